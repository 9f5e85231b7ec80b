"""Reads HDF5: ONE's tree /value/<record>/<input>, typed or raw, or an array for each input."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import h5py
import numpy as np

from pipeline.errors import UserError, some
from pipeline.formats.datasets.dataset import Dataset, Rows, stacked
from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.raw import from_bytes
from pipeline.formats.datasets.storage import CHUNK_BYTES, File, Spill, Stored
from pipeline.graph import Array


def open_hdf5(path: Path, inputs: Inputs) -> Dataset:
    try:
        with h5py.File(path, "r") as root:
            return _Reader(path, root).dataset(inputs)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"Cannot read {path} as an HDF5 file: {error}.") from error


class _Reader:
    """Finds where each dataset lies, so that later reads need neither h5py nor its lock."""

    def __init__(self, path: Path, root: h5py.File) -> None:
        self.path, self.root, self.file, self.spill = path, root, File.at(path), cache(Spill)

    def dataset(self, inputs: Inputs) -> Dataset:
        if isinstance(self.root.get("value"), h5py.Group):
            return replace(self.records(self.root["value"], inputs), files=[self.path])
        names: list[str] = []
        self.root.visit(names.append)
        shapes = {n: self.root[n].shape for n in names if isinstance(self.root[n], h5py.Dataset)}

        def rows(name: str) -> Rows:
            return Rows(shapes[name], self.locate(self.root[name]).row)

        return replace(stacked(shapes, rows, inputs, str(self.path)), files=[self.path])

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
            records.append([self.locate(dataset) for dataset in datasets])

        def read(index: int) -> list[Array]:
            arrays = [stored.read() for stored in records[index]]
            return list(map(from_bytes, inputs, arrays)) if raw else arrays

        labels = None
        if isinstance(dataset := self.root.get("labels"), h5py.Dataset):
            labels = Rows(dataset.shape or (0,), self.locate(dataset).row)
        return Dataset(str(self.path), len(records), read, labels)

    def locate(self, dataset: h5py.Dataset) -> Stored:
        """Find a dataset's place in the file if it lies there plainly, or else decode a copy."""
        dtype, shape, where = dataset.dtype, dataset.shape, f"{self.path}: {dataset.name}"
        if shape is None or dtype.hasobject:
            raise UserError(f"{where} holds no numbers.")
        offset = dataset.id.get_offset()
        elsewhere = offset is None and (dataset.external or dataset.is_virtual)
        if elsewhere or dataset.id.fileno != self.root.id.fileno:
            raise UserError(f"{where} lies in another file. Copy it into this one.")
        if offset is not None and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True):
            return Stored(self.file, offset, dtype, shape)
        spill = self.spill()
        if dataset.nbytes <= CHUNK_BYTES:
            return spill.add(np.asarray(dataset[()]))
        stored = Stored(spill, spill.size, dtype, shape)
        step = max(CHUNK_BYTES * len(dataset) // dataset.nbytes, (dataset.chunks or (1,))[0])
        for start in range(0, len(dataset), step):
            spill.add(dataset[start : start + step])
        return stored
