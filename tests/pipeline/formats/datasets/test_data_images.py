"""Folders of images, and their labels."""

import numpy as np
import pytest
from PIL import Image

from pipeline.config.data import ChannelOrder, Interpolation
from pipeline.errors import UserError
from pipeline.graph import DType
from tests.support.data_sets import column, labels, load, loading, ramp, taking
from tests.support.nets import classifier

MODEL = taking(x=(1, 4, 6, 3))
PIXELS = 3 * ramp(4, 6, 3, dtype=np.uint8)
GREY = PIXELS[..., 0]


def write(folder, *names, pixels=PIXELS):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name, "PNG")
    return folder


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"scale": 1}, PIXELS),
        ({"scale": "1/255"}, PIXELS / 255),
        ({"mean": 127.5, "std": 127.5}, PIXELS / 127.5 - 1),
        (
            {"scale": 0.01, "mean": [0.1, 0.2, 0.3], "std": [1, 0.5, 0.25]},
            (PIXELS / 100 - [0.1, 0.2, 0.3]) * [1, 2, 4],
        ),
        ({"channel_order": ChannelOrder.bgr, "mean": [9, 0, 0]}, PIXELS[..., ::-1] - [9, 0, 0]),
    ],
)
def test_pixels_are_normalized_as_declared(tmp_path, keys, expected):
    [[found]] = load(MODEL, write(tmp_path, "a.png"), **keys)
    np.testing.assert_allclose(found[0], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "Set data.scale"),
        ({"mean": 0.5, "std": 0.5}, "Set data.scale"),
        ({"scale": 255}, "data.scale=1/255"),
        ({"scale": 1, "std": 0}, "data.std must not be 0"),
        ({"scale": "half"}, "data.scale: 'half' is not a number"),
        ({"scale": 1, "mean": float("nan")}, "data.mean: nan is not a number"),
        ({"scale": 1, "mean": [1, 2]}, "data.mean has 2 values"),
        ({"scale": 1, "resize": "squash"}, "stretch, crop, pad"),
        ({"scale": 1, "resize": [3, 6]}, "fewer than the 4 x 6"),
    ],
)
def test_unclear_preprocessing_is_refused(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        load(MODEL, write(tmp_path, "a.png"), **keys)


def test_image_keys_are_not_ignored_for_arrays(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((2, 4, 6, 3)))
    with pytest.raises(UserError, match=r"data\.mean applies only to a folder of images"):
        load(MODEL, tmp_path / "a.npy", mean=127.5)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ((1, 3, 4, 6), PIXELS.transpose(2, 0, 1)[None]),
        ((4, 6, 3), PIXELS),
        ((-1, -1, -1, 3), PIXELS[None]),
        ((1, 4, 6, 4), np.dstack([PIXELS, np.full((4, 6), 255)])[None]),
        ((1, 4, 6, 1), np.rint(PIXELS @ [0.299, 0.587, 0.114])[None, ..., None]),
        ((-1, 4, 6), np.rint(PIXELS @ [0.299, 0.587, 0.114])[None]),
        (((1, 4, 6, 3), DType.uint8), PIXELS[None]),
    ],
)
def test_the_input_decides_the_layout(tmp_path, spec, expected):
    [[found]] = load(taking(x=spec), write(tmp_path, "a.png"), scale=1)
    assert found.shape == expected.shape
    assert found.flags.c_contiguous
    np.testing.assert_array_equal(found, expected)


WIDE = ramp(2, 6, dtype=np.uint8) + 1
TWICE = WIDE.repeat(2, 0).repeat(2, 1)


@pytest.mark.parametrize(
    ("side", "resize", "expected"),
    [
        (6, None, WIDE.repeat(3, 0)),
        (2, "crop", WIDE[:, 2:4]),
        (6, "pad", np.pad(WIDE, ((2, 2), (0, 0)))),
        (2, 4, TWICE[1:3, 5:7]),
        (2, [4, 6], WIDE.repeat(2, 0)[1:3, 2:4]),
        (-1, [4, 12], TWICE),
        (-1, 4, TWICE),
    ],
)
def test_resizing(tmp_path, side, resize, expected):
    keys = {"scale": 1, "resize": resize, "interpolation": Interpolation.nearest}
    [[found]] = load(taking(x=(1, side, side, 1)), write(tmp_path, "a.png", pixels=WIDE), **keys)
    np.testing.assert_array_equal(found[0, ..., 0], expected)


def test_images_of_every_kind_give_their_pixels(tmp_path):
    image, turned = Image.fromarray(GREY), Image.Exif()
    turned[0x0112] = 6
    image.save(tmp_path / "grey.PNG")
    image.convert("RGB").save(tmp_path / "colour.BMP")
    image.convert("RGBA").save(tmp_path / "alpha.png")
    image.convert("LA").save(tmp_path / "grey alpha.png")
    image.convert("P").save(tmp_path / "palette.png", transparency=bytes(range(256)))
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "turned.png", exif=turned)
    for stray in (".DS_Store", "._grey.PNG", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    samples, run = loading(MODEL, tmp_path, scale=1)
    np.testing.assert_array_equal(
        column(samples), np.broadcast_to(GREY[..., None], (7, 1, 4, 6, 3))
    )
    assert run.notes == [f"These files of {tmp_path} are not taken as samples: notes.txt."]


def test_images_are_decoded_once(tmp_path):
    samples, run = loading(MODEL, write(tmp_path, "a.png"), scale=1)
    str(run.stage_key)
    (tmp_path / "a.png").unlink()
    np.testing.assert_array_equal(samples[0][0][0], PIXELS)


def test_a_broken_image_is_named(tmp_path):
    write(tmp_path, "a.png", "b.png")
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:50])
    with pytest.raises(UserError, match=r"sample 1 \(b.png\) cannot be read"):
        load(MODEL, tmp_path, scale=1)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["dog/a.png", "cat/a.png", "cat/b.png", "emu/more/a.png"], [0, 0, 1, 2]),
        (["10/a.png", "2/a.png"], [2, 10]),
        (["cat/a.png", "emu/a.png"], [None, None]),
        (["0/a.png", "b.png"], [None, None]),
    ],
)
def test_subfolders_give_labels_or_a_note(tmp_path, names, expected):
    samples, run = loading(MODEL, write(tmp_path, *names), scale=1)
    assert labels(samples) == expected
    assert bool(run.notes) == (not set(expected) <= {0, 1, 2})


TABLES = {
    "plain": "file,label\n0.png,2\n1.png,0\nsub/Café 2.png,1\n",
    "no header": "sub/Café 2.png,1\n1.png,0\n0.png,2",
    "spreadsheet": "\ufeffsep=;\r\nMy set;\r\n\r\nLABEL;Name\r\n2,0;0.PNG\r\n;\r\n0;1.png\r\n"
    '1;"SUB\\CAFE\u0301 2.png"\r\n',
    "pandas": ",file,class,Label\n0,1.png,x,0.0\n1,0.png,y,2.00e+00\n2,Café 2.png,z,1.0\n",
    "stems and names": "0\tEMU\n1\tcat\nCafé 2\t dog \nabsent\tcat\n",
}


@pytest.mark.parametrize("style", TABLES)
def test_a_table_gives_labels(tmp_path, style):
    write(tmp_path, "0.png", "1.png", "sub/Café 2.png")
    (tmp_path / "Labels.CSV").write_bytes(TABLES[style].encode())
    assert labels(load(MODEL, tmp_path, scale=1)) == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a.png,1\n", "no row for b.png"),
        (b"a.png,1\nb.png,\n", "line 2: b.png has no label"),
        (b"a.png,1\nb.png,1\na.png,2\n", "line 3: a.png has two labels"),
        (b"a.png,1\nb.png,#N/A\n", "line 2: the label '#N/A' is not a class number"),
        (b"a.png;1.000\nb.png;2\n", "line 1: the label '1.000'"),
        (b"c.png,1\n", "names no file"),
        ("a.png,1\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, text, message):
    (write(tmp_path, "a.png", "b.png") / "labels.csv").write_bytes(text)
    with pytest.raises(UserError, match=message):
        load(MODEL, tmp_path, scale=1)


def test_masks_that_a_table_names_are_no_samples(tmp_path):
    write(write(tmp_path, "a.png", "b.png"), "a_mask.png", "b_mask.png", pixels=GREY)
    (tmp_path / "labels.csv").write_text("file,mask,id\na.png,a_mask.png,7\nb.png,b_mask.png,8\n")
    samples = load(MODEL, tmp_path, scale=1)
    np.testing.assert_array_equal(column(samples), [[PIXELS]] * 2)
    assert labels(samples) == [None, None]


def test_the_cache_key_follows_names_and_labels(tmp_path):
    folder, table = write(tmp_path / "set", "0/a.png", "1/b.png"), tmp_path / "table.csv"

    def key(**keys):
        return str(loading(MODEL, folder, scale=1, **keys)[1].stage_key)

    keys = [key()]
    assert key() == keys[0]
    (folder / "1").rename(folder / "2")
    keys.append(key())
    for label in "01":
        table.write_text(f"a.png,0\nb.png,{label}\n")
        keys.append(key(labels_file=str(table)))
    assert len(set(keys)) == 4


def test_images_give_the_model_of_their_arrays(tmp_path, run):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)
    model, data = classifier(tmp_path, x0=pixels * (1 / 255) - 0.5)
    for index, image in enumerate(pixels):
        write(tmp_path / "my images", f"{min(index, 9)}/{index}.png", pixels=image)
    keys = f"data.path={tmp_path / 'my images'}", "data.scale=1/255", "data.mean=[0.5,0.5,0.5]"
    outcome = run(model, *keys, "experiment=fast")
    assert outcome.path.read_bytes() == run(model, data, "experiment=fast").path.read_bytes()
    assert "top1" in outcome.result["error"]
