"""The data formats of ONE's record-minmax: HDF5, list and directory."""

import h5py
import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.formats.datasets import hdf5
from pipeline.graph import DType
from tests.support.data_sets import column, labels, load, loading, ramp, taking
from tests.support.nets import classifier

MODEL = taking(x=(1, 2, 3), ids=((2,), DType.int64), keep=((), DType.bool))
COUNT = 12
COLUMNS = ramp(COUNT, 1, 2, 3), ramp(COUNT, 2, dtype=np.int64), np.arange(COUNT) % 3 == 0
RECORDS = [[np.asarray(x) for x in record] for record in zip(*COLUMNS, strict=True)]


def assert_right(samples):
    for position, expected in enumerate(COLUMNS):
        np.testing.assert_array_equal(column(samples, position), expected, strict=True)


def write_h5(path, store=lambda x: {"data": x}, raw=False, records=RECORDS, **options):
    with h5py.File(path, "w", **options) as file:
        group = file.create_group("value")
        if raw:
            group.attrs["rawData"] = "1"
        for index, record in enumerate(records):
            for position, values in enumerate(record):
                group.create_dataset(f"{index}/{position}", **store(values))
    return path


H5_FORMS = {
    "typed": {},
    "big-endian": {"store": lambda x: {"data": x.astype(x.dtype.newbyteorder(">"))}},
    "compressed": {"store": lambda x: {"data": x, "compression": "gzip" if x.ndim else None}},
    "user block": {"userblock_size": 512},
    "raw": {"raw": True, "store": lambda x: {"data": np.frombuffer(x.tobytes(), np.uint8)}},
    "raw mark on typed data": {"raw": True},
}


@pytest.mark.parametrize("form", H5_FORMS)
def test_hdf5_records_are_read_in_numeric_order(tmp_path, form):
    assert_right(load(MODEL, write_h5(tmp_path / "data.h5", **H5_FORMS[form])))


@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "chunks": True}])
def test_hdf5_may_hold_an_array_for_each_input(tmp_path, monkeypatch, options):
    monkeypatch.setattr(hdf5, "BLOCK_BYTES", 50)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        for name, values in zip(("x", "ids", "keep", "labels"), (*COLUMNS, range(12)), strict=True):
            file.create_dataset(name, data=values, **options)
    samples = load(MODEL, tmp_path / "data.h5")
    assert_right(samples)
    assert labels(samples) == list(range(12))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("value/4", None, "no group /value/4"),
        ("value/4/1", None, "sample 4 holds 0, 2"),
        ("value/4/0", np.zeros((1, 3, 2)), "sample 4 has the shape"),
        ("value/4/0", np.full((1, 2, 3), np.inf), "sample 4 has infinity in input 'x'"),
        ("value/4/0", "text", "holds no numbers"),
        ("value/4/0", h5py.ExternalLink("other.h5", "value/4/0"), "lies in another file"),
    ],
)
def test_a_faulty_record_is_named(tmp_path, name, values, message):
    write_h5(tmp_path / "other.h5")
    with h5py.File(write_h5(tmp_path / "data.h5"), "a") as file:
        del file[name]
        if values is not None:
            file[name] = values
    with pytest.raises(UserError, match=message):
        load(MODEL, tmp_path / "data.h5")


def test_an_empty_or_cut_hdf5_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no samples"):
        load(MODEL, write_h5(tmp_path / "empty.h5", records=[]))
    path = write_h5(tmp_path / "data.h5")
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(UserError, match="as an HDF5 file"):
        load(MODEL, path)


@pytest.fixture
def raw_files(tmp_path, monkeypatch):
    """For each record, the names of a file for each input and of one that joins them."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my data").mkdir()
    rows = []
    for index, record in enumerate(RECORDS):
        contents = [values.tobytes() for values in record]
        rows.append([f"my data/In {index}_{position}.bin" for position in range(4)])
        for name, content in zip(rows[-1], [*contents, b"".join(contents)], strict=True):
            (tmp_path / name).write_bytes(content)
    return rows


LINES = {
    "plain": lambda names: " ".join(names[:3]) + "\n",
    "joined": lambda names: names[3] + "\n",
    "blank lines and spaces": lambda names: "\n  " + "   ".join(names[:3]) + " \n\n",
    "comments": lambda names: "# a sample\n" + "\t".join(names[:3]) + "\n",
    "quoted": lambda names: " ".join(f'"{name}"' for name in names[:3]) + "\n",
    "spreadsheet": lambda names: ";".join(names[:3]) + ";\r\n;;;\r\n",
    "windows": lambda names: " ".join(names[:3]).replace("/", "\\").upper() + "\r\n",
}


@pytest.mark.parametrize("style", LINES)
def test_a_list_is_read_as_people_write_it(tmp_path, raw_files, style):
    (tmp_path / "list.txt").write_text("".join(map(LINES[style], raw_files)), "utf-8-sig")
    assert_right(load(MODEL, "list.txt"))


def test_a_list_finds_files_beside_itself_and_is_keyed_by_them(tmp_path, raw_files):
    path = tmp_path / "my data" / "list.txt"
    path.write_text("\n".join(names[3].removeprefix("my data/") for names in raw_files))
    samples, run = loading(MODEL, path)
    assert_right(samples)
    before = str(run.stage_key)
    (tmp_path / raw_files[5][3]).write_bytes(bytes(41))
    assert str(loading(MODEL, path)[1].stage_key) != before


@pytest.mark.parametrize(
    ("picks", "message"),
    [
        ([0, 1], "line 2 names 2 files"),
        ([1, 0, 2], r"sample 0 \(line 2\) has 16 bytes for input 'x', which takes 24"),
        ([0], "has 24 bytes, and the model takes 24 for input 'x', 16"),
        ([0, 4], "line 2: there is no file 'gone.bin'"),
        ([], "holds no samples"),
    ],
)
def test_a_faulty_line_is_named(tmp_path, raw_files, picks, message):
    names = [*raw_files[0], "gone.bin"]
    (tmp_path / "list.txt").write_text("\n" + " ".join(names[at] for at in picks))
    with pytest.raises(UserError, match=message):
        load(MODEL, "list.txt")


def test_a_directory_is_sorted_and_follows_links(tmp_path, raw_files):
    folder = tmp_path / "records"
    (folder / "deeper").mkdir(parents=True)
    for index in np.random.default_rng(0).permutation(COUNT):
        (folder / str(index)).symlink_to(tmp_path / raw_files[index][3])
    for stray in (".DS_Store", "Thumbs.db", "README.txt", "deeper/0"):
        (folder / stray).write_text("stray")
    assert_right(load(MODEL, folder))


def test_all_formats_and_spellings_give_one_model(tmp_path, run):
    model, data = classifier(tmp_path, count=5)
    values = np.load(tmp_path / "net.npz")["x0"]
    (tmp_path / "raw").mkdir()
    for index, sample in enumerate(values):
        sample.tofile(tmp_path / "raw" / f"{index}.npy")
    (tmp_path / "files.in").write_text("".join(f"raw/{i}.npy\n" for i in range(5)))
    write_h5(tmp_path / "records", records=values[:, None])
    expected = run(model, data, "experiment=one").path.read_bytes()
    for name, spelling in {"raw": "directory", "files.in": "filelist", "records": "HDF5"}.items():
        keys = f"data.path={tmp_path / name}", f"data.format={spelling}"
        assert run(model, *keys, "experiment=one").path.read_bytes() == expected
    with pytest.raises(UserError, match=r"cannot tell the format.*data\.format"):
        run(model, f"data.path={tmp_path / 'files.in'}")
    with pytest.raises(UserError, match=r"data\.validation_path: there is no file"):
        run(model, data, f"data.validation_path={tmp_path / 'gone.npz'}")
