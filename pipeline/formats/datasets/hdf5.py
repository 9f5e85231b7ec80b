"""Reads HDF5: ONE's tree /value/<record>/<input>, typed or raw, or an array for each input."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from pipeline.errors import UserError, some
from pipeline.formats.datasets.binding import by_name, labels_key
from pipeline.formats.datasets.dataset import Dataset, Rows, stacked
from pipeline.formats.datasets.inputs import Inputs, Shape
from pipeline.formats.datasets.labels import numbered
from pipeline.formats.datasets.raw import from_bytes
from pipeline.formats.datasets.storage import File, Spill, Stored
from pipeline.graph import Array

# Small chunks are decoded about this much at a time.
BLOCK_BYTES = 1 << 18


def open_hdf5(path: Path, inputs: Inputs) -> Dataset:
    with _opened(path) as root:
        return _Reader(path, root).dataset(inputs)


@contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r") as root:
            yield root
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"Cannot read {path} as an HDF5 file: {error}.") from error


class _Reader:
    """Finds where each dataset lies, so that plain reads need neither h5py nor its lock."""

    def __init__(self, path: Path, root: h5py.File) -> None:
        self.path, self.root, self.file, self.spill = path, root, File.at(path), cache(Spill)
        self.decoding = threading.Lock()

    def dataset(self, inputs: Inputs) -> Dataset:
        if isinstance(self.root.get("value"), h5py.Group):
            return replace(self.records(self.root["value"], inputs), files=[self.path])
        found = {name: self.root.get(name) for name in self.names(inputs)}
        shapes = {name: _shape(x) for name, x in found.items() if isinstance(x, h5py.Dataset)}

        def rows(name: str) -> Rows:
            labels = name == labels_key(shapes, inputs)
            return self.labels(found[name], inputs) if labels else self.rows(found[name])

        return replace(stacked(shapes, rows, inputs, str(self.path)), files=[self.path])

    def names(self, inputs: Inputs) -> list[str]:
        """List each object once, and then the links that are named as an input or the labels."""
        names: list[str] = []
        links: list[str] = []
        self.root.visit(names.append)
        self.root.id.links.visit(lambda name: links.append(name.decode(errors="replace")))
        links = [name for name in links if name not in names]
        wanted = *by_name(links, inputs, str(self.path)), labels_key(links, inputs)
        return names + [name for name in wanted if name]

    def records(self, group: h5py.Group, inputs: Inputs) -> Dataset:
        keys, raw = [str(i) for i in range(len(inputs))], "rawData" in group.attrs
        records = []
        for index in range(len(group)):
            record = group.get(str(index))
            if not isinstance(record, h5py.Group):
                raise UserError(
                    f"{self.path} has no group /value/{index}. Number the samples from 0, "
                    "without gaps or leading zeros."
                )
            datasets = [record.get(key) for key in keys]
            if len(record) != len(keys) or not all(isinstance(x, h5py.Dataset) for x in datasets):
                raise UserError(
                    f"{self.path}: sample {index} holds {some(record) or 'nothing'}. It needs "
                    f"one dataset for each input of the model, named {some(keys)}."
                )
            records.append(list(map(self.whole, datasets)))

        def read(index: int) -> list[Array]:
            arrays = [stored.read() for stored in records[index]]
            return list(map(from_bytes, inputs, arrays)) if raw else arrays

        labels = None
        if isinstance(dataset := self.root.get("labels"), h5py.Dataset):
            labels = self.labels(dataset, inputs)
        return Dataset(str(self.path), len(records), read, labels)

    def rows(self, dataset: h5py.Dataset) -> Rows:
        """Read a dataset by its first axis. Only the blocks that are asked for are decoded."""
        if stored := self.in_place(dataset):
            return Rows(stored.shape, stored.row)
        name, chunk = dataset.name, (dataset.chunks or (1,))[0]
        step = chunk * max(BLOCK_BYTES * len(dataset) // max(dataset.nbytes * chunk, 1), 1)

        @cache
        def block(number: int) -> Stored:
            with _opened(self.path) as root:
                return self.spill().add(root[name][number * step : (number + 1) * step])

        def row(index: int) -> Array:
            with self.decoding:
                return block(index // step).row(index % step)

        return Rows(_shape(dataset), row)

    def labels(self, dataset: h5py.Dataset, inputs: Inputs) -> Rows:
        """Read the labels. Strings are class numbers or names, as in a table, or stay strings."""
        if not dataset.shape:
            return Rows((0,), np.asarray)
        if not h5py.check_string_dtype(dataset.dtype):
            return self.rows(dataset)
        self.check_file(dataset)
        texts = np.array(dataset.asstr("utf-8", "replace")[()], str)
        numbers = numbered(texts.ravel().tolist(), inputs, self.path)
        values = texts if numbers is None else numbers.reshape(texts.shape)
        return Rows(values.shape, lambda index: values[index, ...])

    def whole(self, dataset: h5py.Dataset) -> Stored:
        return self.in_place(dataset) or self.spill().add(np.asarray(dataset[()]))

    def in_place(self, dataset: h5py.Dataset) -> Stored | None:
        """Find a dataset's place in the file, if it lies there plainly."""
        dtype, own = dataset.dtype, dataset.id
        if dataset.shape is None or dtype.hasobject:
            raise UserError(f"{self.path}: {dataset.name} holds no numbers.")
        self.check_file(dataset)
        # Behind a user block, a dataset that was never written has an offset too.
        offset = own.get_offset() if own.get_storage_size() else None
        if offset is None or own.get_type() != h5py.h5t.py_create(dtype, logical=True):
            return None
        return Stored(self.file, offset, dtype.base, _shape(dataset))

    def check_file(self, dataset: h5py.Dataset) -> None:
        elsewhere = dataset.id.get_offset() is None and (dataset.external or dataset.is_virtual)
        if elsewhere or dataset.id.fileno != self.root.id.fileno:
            raise UserError(
                f"{self.path}: {dataset.name} lies in another file. Copy it into this one."
            )


def _shape(dataset: h5py.Dataset) -> Shape:
    """Return the shape as NumPy reads it: the elements may be arrays themselves."""
    return *(dataset.shape or ()), *dataset.dtype.shape
