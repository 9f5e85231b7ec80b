"""Reads .npy and .npz files a sample at a time. Nothing is ever unpickled."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from pipeline.errors import UserError
from pipeline.formats.datasets.dataset import Dataset, Rows, stacked
from pipeline.formats.datasets.inputs import Inputs, Shape
from pipeline.formats.datasets.storage import CHUNK_BYTES, File, Spill, Stored
from pipeline.graph import Array

# numpy parses a header as Python code; zipfile raises RuntimeError for encryption.
# A damaged shape can ask for any amount of memory.
_DAMAGE = (
    *(ValueError, TypeError, SyntaxError, TokenError, EOFError, OSError),
    *(zipfile.BadZipFile, zlib.error, struct.error, RuntimeError, MemoryError),
)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise UserError(
            f"Cannot read {path} as a NumPy file: {str(error) or 'it is cut short'}. "
            "Write it again with numpy.save or numpy.savez, with no pickled objects."
        ) from error


@dataclass(frozen=True)
class _Header:
    shape: Shape
    fortran: bool
    dtype: np.dtype[Any]

    @staticmethod
    def read(stream: IO[bytes], size: int) -> "_Header":
        """Read the header, and leave the stream, of `size` bytes in all, at the first value."""
        old = np.lib.format.read_magic(stream) == (1, 0)
        parse = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        header = _Header(*parse(stream))
        short = math.prod(header.shape) * header.dtype.itemsize > size - stream.tell()
        if (short and not header.dtype.hasobject) or min(header.shape, default=0) < 0:
            raise ValueError(f"it is too short for its shape {list(header.shape)}")
        return header

    def refuse_objects(self, where: str) -> None:
        if self.dtype.hasobject:
            raise UserError(
                f"{where} holds pickled Python objects, which are never loaded. Save arrays of "
                "numbers; samples of different shapes go in a folder, one file for each."
            )


def load_npy(path: Path) -> Array:
    """Read a small .npy file whole."""
    with _reading(path), path.open("rb") as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)


def load_npz(path: Path) -> dict[str, Array]:
    """Read a small .npz file whole."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        read = np.lib.format.read_array
        return {k: read(archive.open(m), allow_pickle=False) for k, m in _members(archive).items()}


def open_npy(paths: Mapping[str, Path], inputs: Inputs, where: str) -> Dataset:
    """Open one file for each named array."""

    def shape(path: Path) -> Shape:
        with _reading(path), path.open("rb") as stream:
            return _Header.read(stream, path.stat().st_size).shape

    shapes = {key: shape(path) for key, path in paths.items()}
    dataset = stacked(shapes, lambda key: npy_rows(paths[key]), inputs, where)
    return replace(dataset, files=list(paths.values()))


def npy_rows(path: Path) -> Rows:
    with _reading(path), path.open("rb") as stream:
        header = _Header.read(stream, path.stat().st_size)
        header.refuse_objects(str(path))
        if header.fortran:
            return _transposed(stream, header)
        return _rows(File.at(path), stream.tell(), header)


def open_npz(path: Path, inputs: Inputs) -> Dataset:
    def shape(member: zipfile.ZipInfo) -> Shape:
        with archive.open(member) as stream:
            return _Header.read(stream, member.file_size).shape

    def rows(key: str) -> Rows:
        member = members[key]
        with archive.open(member) as stream:
            header = _Header.read(stream, member.file_size)
            header.refuse_objects(f"{path}: the array {key!r}")
            if header.fortran:
                return _transposed(stream, header)
            if member.compress_type != zipfile.ZIP_STORED:
                spill = Spill()
                while chunk := stream.read(CHUNK_BYTES):
                    spill.write(spill.size, chunk)
                return _rows(spill, 0, header)
            skipped = stream.tell()
            while stream.read(CHUNK_BYTES // 16):
                pass  # Reading to the end checks the checksum.
        # A member's local header has 30 bytes, and ends with the sizes of two further fields.
        file = File.at(path)
        fields = file.read(member.header_offset + 26, np.dtype("<u2"), (2,))
        return _rows(file, member.header_offset + 30 + int(fields.sum()) + skipped, header)

    with _reading(path), zipfile.ZipFile(path) as archive:
        members = _members(archive)
        shapes = {key: shape(member) for key, member in members.items()}
        return replace(stacked(shapes, rows, inputs, str(path)), files=[path])


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    members = (member for member in archive.infolist() if member.filename.endswith(".npy"))
    return {member.filename.removesuffix(".npy"): member for member in members}


def _rows(file: File, offset: int, header: _Header) -> Rows:
    return Rows(header.shape, Stored(file, offset, header.dtype, header.shape).row)


def _transposed(stream: IO[bytes], header: _Header) -> Rows:
    """Gather the samples that Fortran order interleaves, a slab of the file at a time."""
    count, *shape = header.shape or (1,)
    size, width, spill = math.prod(shape), header.dtype.itemsize, Spill()
    step = max(4 * CHUNK_BYTES // max(count * width, 1), 1)
    for start in range(0, size if count else 0, step):
        slab = np.frombuffer(stream.read(min(step, size - start) * count * width), header.dtype)
        for index, piece in enumerate(slab.reshape(-1, count).T):
            spill.write((index * size + start) * width, piece.tobytes())
    stored = Stored(spill, 0, header.dtype, (count, *reversed(shape)))
    return Rows(header.shape, lambda index: stored.row(index).T, slow=True)
