"""Reads arrays at known places in files. They are not mapped, so none stays in memory."""

import math
import tempfile
import threading
import weakref
from dataclasses import dataclass
from io import BufferedRandom, BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.formats.datasets.inputs import Shape
from pipeline.graph import Array

# How much of a large array is in memory while it is decoded.
CHUNK_BYTES = 4 << 20


class File:
    """Any thread may read this open file. It closes with its last user."""

    def __init__(self, name: str, stream: BufferedReader | BufferedRandom) -> None:
        self.name, self._stream, self._lock = name, stream, threading.Lock()
        weakref.finalize(self, stream.raw.close)

    @staticmethod
    def at(path: Path) -> "File":
        return File(str(path), path.open("rb"))

    def read(self, offset: int, dtype: np.dtype[Any], shape: Shape) -> Array:
        values = np.empty(math.prod(shape), dtype)
        with self._lock:
            self._stream.seek(offset)
            size = self._stream.readinto(values.view(np.uint8).data)
        if size != values.nbytes:
            raise UserError(f"{self.name} is cut short, or changed during the run.")
        return values.reshape(shape)


@dataclass(frozen=True, slots=True)
class Stored:
    """A C-ordered array lies in this file, `offset` bytes from its start."""

    file: File
    offset: int
    dtype: np.dtype[Any]
    shape: Shape

    def read(self) -> Array:
        return self.file.read(self.offset, self.dtype, self.shape)

    def row(self, index: int) -> Array:
        step = math.prod(self.shape[1:]) * self.dtype.itemsize
        return self.file.read(self.offset + index * step, self.dtype, self.shape[1:])


class Spill(File):
    """This nameless temporary file keeps what is costly to decode again. One thread fills it."""

    def __init__(self) -> None:
        super().__init__("The temporary copy of the samples", tempfile.TemporaryFile())  # noqa: SIM115
        self.size = 0

    def write(self, offset: int, content: bytes) -> None:
        try:
            with self._lock:
                self._stream.seek(offset)
                self._stream.write(content)
                self._stream.flush()
        except OSError as error:
            raise UserError(
                f"Cannot keep the decoded samples in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error
        self.size = max(self.size, offset + len(content))

    def add(self, values: Array) -> Stored:
        stored = Stored(self, self.size, values.dtype, values.shape)
        self.write(self.size, values.tobytes())
        return stored
