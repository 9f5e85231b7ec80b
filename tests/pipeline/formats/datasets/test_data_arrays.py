"""NumPy files: layouts, conversions and faults."""

import json
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.formats.datasets import numpy_files
from pipeline.graph import DType, Grid
from tests.support.data_sets import column, labels, load, loading, npz, ramp, taking
from tests.support.nets import Net, classifier

IMAGE = taking(x=(1, 4, 5, 3))
PAIR = taking(a=(1, 4), b=(1, 4))
X = ramp(6, 1, 4, 5, 3)
FORMS = {
    "plain": X,
    "no batch axis": X[:, 0],
    "float64": X.astype(np.float64),
    "float16": X.astype(np.float16),
    "integers": X.astype(np.int64),
    "big-endian": X.astype(">f4"),
    "fortran": np.asfortranarray(X),
    "all at once": np.asfortranarray(X[:, 0].astype(">f8")),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_every_form_of_an_array_gives_the_same_samples(tmp_path, monkeypatch, save, form):
    monkeypatch.setattr(numpy_files, "CHUNK_BYTES", 44)
    with (tmp_path / "data").open("wb") as file:
        save(file, FORMS[form])
    samples = load(IMAGE, tmp_path / "data")
    np.testing.assert_array_equal(column(samples), X, strict=True)
    assert samples[5][0].flags.c_contiguous
    assert samples[5][0].dtype == np.dtype("=f4")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_threads_read_in_any_order(tmp_path, save):
    save(tmp_path / "data.npz", x=X)
    samples, order = (
        load(IMAGE, tmp_path / "data.npz"),
        np.random.default_rng(0).integers(0, 6, 999),
    )
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(column(pool.map(samples.__getitem__, order)), X[order])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_memory_does_not_hold_the_data_set(tmp_path, monkeypatch, save, order):
    monkeypatch.setattr(numpy_files, "CHUNK_BYTES", 1 << 17)
    values = np.zeros((400, 100, 100), np.float32, order)
    save(tmp_path / "data.npz", x=values, labels=values)
    model = taking(x=(1, 100, 100))
    tracemalloc.start()
    try:
        samples = load(model, tmp_path / "data.npz")
        assert sum(x.size + samples.label(i).size for i, [x] in enumerate(samples)) == 8_000_000
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("wanted", "given", "made"),
    [
        ((1, 4, 5, 1), (4, 5), (1, 4, 5, 1)),
        ((-1, 4), (4,), (1, 4)),
        ((-1, 4), (3, 4), (3, 4)),
        ((1, -1, -1, 3), (6, 7, 3), (1, 6, 7, 3)),
        ((3, 4), (1, 3, 4), (3, 4)),
        ((), (), ()),
        ((), (1,), ()),
        ((1,), (), (1,)),
    ],
)
def test_samples_get_the_full_shape(tmp_path, wanted, given, made):
    samples = load(taking(x=wanted), npz(tmp_path, x=ramp(2, *given)))
    np.testing.assert_array_equal(column(samples), ramp(2, *made), strict=True)


def test_rows_fill_a_fixed_batch(tmp_path):
    model = taking(x=(3, 4))
    samples = load(model, npz(tmp_path, x=ramp(6, 4), labels=np.arange(6.0)))
    np.testing.assert_array_equal(column(samples), ramp(2, 3, 4))
    assert labels(samples) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(UserError, match=r"7 samples.*multiple of 3"):
        load(model, npz(tmp_path, x=ramp(7, 4)))


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        (DType.float32, np.nan, "NaN"),
        (DType.float32, -np.inf, "infinity.*-1e9"),
        (DType.float32, 1e39, r"1e\+39.*float32"),
        (DType.int32, 0.5, "0.5.*int32"),
        (DType.int32, 2**31, "2147483648.*int32"),
        (DType.int64, 2.0**63, "int64"),
        (DType.uint8, -1, "-1.*uint8"),
        (DType.bool, 2, "2.*bool"),
    ],
)
def test_a_bad_value_names_its_sample_and_input(tmp_path, dtype, value, message):
    values = np.ones((5, 4), type(value))
    values[3, 2] = value
    with pytest.raises(UserError, match=f"sample 3 has (?=.*'ids').*{message}"):
        load(taking(ids=((1, 4), dtype)), npz(tmp_path, ids=values))


def test_exact_conversions_and_large_masks_pass(tmp_path):
    model = taking(ids=((1, 2), DType.int32), keep=((1, 2), DType.bool), mask=(1, 2))
    lowest = float(np.finfo(np.float32).min)
    [sample] = load(model, npz(tmp_path, ids=[[7.0, 9.0]], keep=[[0, 1]], mask=[[0, lowest]]))
    assert [values.dtype.name for values in sample] == ["int32", "bool", "float32"]
    assert [values.tolist() for values in sample] == [[[7, 9]], [[False, True]], [[0, lowest]]]


def test_a_quantized_input_takes_real_values_or_its_own_integers(tmp_path):
    model = taking(x=((1, 2), DType.int8))
    [x] = model.main.inputs
    model = model.rewired({x: replace(x, grid=Grid.of(DType.int8, 0.25, -2))})
    for values in (np.array([[0.5, 1.25]]), np.array([[0, 3]], np.int8)):
        [[found]] = load(model, npz(tmp_path, x=values))
        np.testing.assert_array_equal(found, np.float32([[0.5, 1.25]]), strict=True)


def test_unscaled_pixels_are_noted(tmp_path):
    pixels = np.arange(X.size).reshape(X.shape) % 256
    for values in (pixels.astype(np.uint8), pixels.astype(np.float32)):
        assert "unscaled" in loading(IMAGE, npz(tmp_path, x=values))[1].notes[0]
    for values in (pixels / 255, pixels - 128.0, pixels % 2.0):
        assert not loading(IMAGE, npz(tmp_path, x=values))[1].notes


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X[:0]}, "holds no samples"),
        ({}, "holds no arrays"),
        ({"x": X[..., :2]}, r"sample 0 has the shape \[1, 4, 5, 2\] for input 'x'"),
        ({"x": X.transpose(0, 1, 4, 2, 3)}, "channel axis to the end"),
        ({"x": X, "labels": [1, 2]}, "'x' has 6, 'labels' has 2"),
        ({"x": 1.0}, "no sample axis"),
        ({"x": X.astype(complex)}, "complex128"),
        ({"x": X.astype(str)}, "values of type <U"),
    ],
)
def test_unfit_arrays_are_refused(tmp_path, arrays, message):
    with pytest.raises(UserError, match=message):
        load(IMAGE, npz(tmp_path, **arrays))


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([Marker(tmp_path / "unpickled")] * 6)
    (tmp_path / "folder").mkdir()
    for name in ("one.npy", "folder/0.npy", "folder/1.npy"):
        np.save(tmp_path / name, objects)
    for path in (npz(tmp_path, x=X, labels=objects), tmp_path / "one.npy", tmp_path / "folder"):
        with pytest.raises(UserError, match="pickled"):
            load(IMAGE, path)
    (tmp_path / "renamed.npy").write_bytes(pickle.dumps(objects))
    with pytest.raises(UserError, match="as a NumPy file"):
        load(IMAGE, tmp_path / "renamed.npy")
    assert len(load(IMAGE, npz(tmp_path, x=X, unused=objects))) == 6
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_archive_is_refused_or_read_rightly(tmp_path, save):
    path, random = tmp_path / "data.npz", np.random.default_rng(0)
    save(path, x=X)
    whole, refused = path.read_bytes(), 0
    for at in random.integers(0, len(whole), 150):
        changed = whole[:at] + bytes([whole[at] ^ random.integers(1, 256)]) + whole[at + 1 :]
        for content in (whole[:at], changed):
            path.write_bytes(content)
            try:
                np.testing.assert_array_equal(column(load(IMAGE, path)), X)
            except UserError:
                refused += 1
    assert refused > 250


def write_all(folder, arrays):
    for name, values in arrays.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(values, dict):
            np.savez(folder / name, **values)
        else:
            np.save(folder / name, values)


def test_a_folder_has_a_sample_in_each_file(tmp_path):
    sizes = {"s1.npy": (2, 3, 1), "s2.npy": (4, 2), "s10.npy": (2, 5, 5, 1)}
    write_all(
        tmp_path, {name: ramp(*shape) for name, shape in sizes.items()} | {"labels.npy": [2, 0, 1]}
    )
    (tmp_path / ".DS_Store").write_text("x")
    samples = load(taking(x=(-1, -1, -1, 1)), tmp_path)
    assert [x.shape for [x] in samples] == [(1, 2, 3, 1), (1, 4, 2, 1), (2, 5, 5, 1)]
    assert labels(samples) == [2, 0, 1]


A, B = ramp(3, 1, 4), -ramp(3, 1, 4)
LAYOUTS = {
    "file for each input": {"b.npy": B, "a.npy": A, "labels.npy": [0, 1, 2]},
    "subfolder for each input": {
        f"{key}/{i}.npy": values[i]
        for key, values in {"a": A, "b": B, "labels": [0, 1, 2]}.items()
        for i in range(3)
    },
    "subfolder for each sample": {
        f"{i}/{key}.npy": values[i]
        for key, values in {"a": A, "b": B, "label": [0, 1, 2]}.items()
        for i in range(3)
    },
    "archive for each sample": {f"{i}.npz": {"b": B[i], "a": A[i], "label": i} for i in range(3)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_feeds_several_inputs(tmp_path, layout):
    write_all(tmp_path, LAYOUTS[layout])
    samples = load(PAIR, tmp_path)
    np.testing.assert_array_equal([column(samples, 0), column(samples, 1)], [A, B])
    assert labels(samples) == [0, 1, 2]


def test_subfolders_of_inputs_must_hold_the_same_samples(tmp_path):
    write_all(tmp_path, dict.fromkeys(["a/0.npy", "a/1.npy", "b/1.npy", "b/2.npy"], A[0]))
    with pytest.raises(UserError, match="only one has 0, 2"):
        load(PAIR, tmp_path)


def test_a_fault_in_a_folder_names_the_file(tmp_path):
    write_all(tmp_path, {"a.npy": X[0], "b.npy": X[1, :, :3]})
    with pytest.raises(UserError, match=r"sample 1 \(b.npy\) has the shape"):
        load(IMAGE, tmp_path)


def test_a_held_back_sample_is_checked_before_calibration(tmp_path, run):
    overrides = *classifier(tmp_path), "experiment=fast"
    bad = run(*overrides).result["data"]["held_back"][0]
    values = dict(np.load(tmp_path / "net.npz"))
    values["x0"][bad, 0, 1, 2, 0] = np.nan
    np.savez(tmp_path / "net.npz", **values)
    with pytest.raises(UserError, match=f"sample {bad} has NaN in input 'x0'"):
        run(*overrides)
    failed = json.loads((tmp_path / "run1" / "result.json").read_text())
    assert "data" not in failed["stage_seconds"]


def test_count_takes_evenly_spaced_samples(tmp_path):
    samples = load(IMAGE, npz(tmp_path, x=X, labels=range(6)), count=3)
    np.testing.assert_array_equal(column(samples), X[::2])
    assert labels(samples) == [0, 2, 4]


def test_samples_of_several_sizes_calibrate_a_dynamic_model(tmp_path, run):
    net = Net()
    x = net.input(1, 4, 4, 3, signature=(1, -1, -1, 3))
    model, _ = net.save(tmp_path, net.conv(x, 4, 3))
    write_all(tmp_path / "sizes", {f"{side}.npy": net.normal(side, 9, 3) for side in range(3, 15)})
    outcome = run(model, f"data.path={tmp_path / 'sizes'}", "experiment=fast")
    assert outcome.sqnr > 25
    assert outcome.model.main.inputs[0].shape_signature == (1, -1, -1, 3)
