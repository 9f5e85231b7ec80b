"""Files as HDF5 and Pillow really give them, and data sets that are too large."""

import h5py
import numpy as np
import pytest
from PIL import Image

from pipeline.config.data import DataFormat
from pipeline.errors import UserError
from pipeline.formats.datasets import memory
from tests.support.data_sets import column, labels, load, ramp, taking

ROWS, GREY = taking(x=(1, 8)), taking(x=(1, 4, 4, 1))
VALUES = ramp(6, 1, 8)


@pytest.fixture
def h5(tmp_path):
    return tmp_path / "data.h5"


def test_only_the_chunks_that_are_taken_are_decoded(h5):
    with h5py.File(h5, "w") as file:
        file.create_dataset("x", (10**10, 1, 8), "f4", chunks=(1024, 1, 8))[5 * 10**9] = 7
        file.create_dataset("labels", (10**10,), "i4", chunks=(1024,))[5 * 10**9] = 2
    samples = load(ROWS, h5, count=2)
    assert column(samples).max((1, 2)).tolist() == [0, 7] and labels(samples) == [0, 2]
    with pytest.raises(UserError, match=r"Set data\.count"):
        load(ROWS, h5)


@pytest.mark.parametrize("chunks", [None, (4,)])
def test_elements_may_be_arrays(h5, chunks):
    with h5py.File(h5, "w") as file:
        file.create_dataset("x", (6,), np.dtype(("f4", (1, 8))), chunks=chunks)[...] = VALUES
    np.testing.assert_array_equal(column(load(ROWS, h5)), VALUES)


@pytest.mark.parametrize("soft", [True, False])
def test_inputs_may_be_links(h5, soft):
    with h5py.File(h5, "w") as file:
        file["all/a"], file["all/b"], file["lost"] = VALUES, -VALUES, h5py.SoftLink("/none")
        file["x"] = h5py.SoftLink("/all/b") if soft else file["all/b"]
    np.testing.assert_array_equal(column(load(ROWS, h5)), -VALUES)


def test_a_link_to_another_file_is_named(h5, tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as other, h5py.File(h5, "w") as file:
        other["x"], file["x"] = VALUES, h5py.ExternalLink("other.h5", "/x")
    with pytest.raises(UserError, match="another file"):
        load(ROWS, h5)


@pytest.mark.parametrize("dtype", [h5py.string_dtype(), "S3"])
@pytest.mark.parametrize(
    ("names", "expected"),
    [("dog cat emu", [1, 0, 2]), ("2 2 0", [2, 2, 0]), ("a b a", ["a", "b", "a"])],
)
def test_labels_may_be_strings(h5, dtype, names, expected):
    with h5py.File(h5, "w") as file:
        file["x"], file["labels"] = VALUES[:3], np.array(names.split(), dtype)
    assert labels(load(ROWS, h5)) == expected


@pytest.mark.parametrize("written", [True, False])
def test_a_user_block_moves_nothing(h5, written):
    with h5py.File(h5, "w", userblock_size=512) as file:
        file.create_dataset("x", VALUES.shape, "f4", VALUES if written else None, fillvalue=3)
    np.testing.assert_array_equal(column(load(ROWS, h5)), VALUES if written else 3)


@pytest.mark.parametrize(("dtype", "white"), [("i4", 255), ("i4", 65535), ("f4", 1), ("f4", 255)])
def test_32_bit_images_share_one_white(tmp_path, dtype, white):
    for name, level in enumerate((1, 255)):
        pixels = np.full((4, 4), level * white / 255, dtype)
        Image.fromarray(pixels).save(tmp_path / f"{name}.tiff")
    np.testing.assert_allclose(column(load(GREY, tmp_path, scale=1))[:, 0, 0, 0, 0], [1, 255], 1e-5)


def test_pixels_far_below_black_are_refused(tmp_path):
    Image.fromarray(ramp(4, 4) / 8 - 1).save(tmp_path / "a.tiff")
    with pytest.raises(UserError, match=r"pixels from -1 to 0\.875"):
        load(GREY, tmp_path, scale=1)


@pytest.mark.parametrize("pattern", ["{}.xml", "0.png.{}", "boxes/{}.mat"])
def test_photos_are_not_outvoted_by_their_annotations(tmp_path, pattern):
    Image.fromarray(np.full((4, 4), 9, np.uint8)).save(tmp_path / "0.png")
    (tmp_path / "boxes").mkdir()
    for name in "abc":
        (tmp_path / pattern.format(name)).write_bytes(bytes(64))
    assert column(load(GREY, tmp_path, scale=1)).ravel().tolist() == [9] * 16


@pytest.mark.parametrize(("width", "count"), [(8, 10**9), (2**30, None)])
def test_too_much_noise_is_refused(width, count):
    with pytest.raises(UserError, match=r"Lower data\.count"):
        load(taking(x=(1, width)), None, format=DataFormat.random, count=count)


def test_a_sample_that_exceeds_the_memory_is_named(monkeypatch):
    monkeypatch.setattr(memory, "_noise", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(UserError, match="sample 0 does not fit in memory"):
        load(ROWS, None, format=DataFormat.random)
