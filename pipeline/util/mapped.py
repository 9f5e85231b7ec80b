"""Keeps large arrays in mapped files, so that memory does not follow the size of a model."""

import ctypes
import gc
import mmap
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

HELD_BYTES = 2**26
"""A model, or a store of arrays, stays in memory up to this size."""
# Arrays share files of this size, as each mapped file stays open.
_FILE_BYTES = 2**28
_LEAST_SPILLED_BYTES = 2**14

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_listing = threading.Lock()
_scratch: Path | None = None


def use_scratch(folder: Path | None) -> None:
    """Set the folder of the scratch files. The system's own, None, may lie in memory."""
    global _scratch
    _scratch = folder


def scratch_file() -> IO[bytes]:
    """Open a file without a name, which is gone once nothing holds or maps it."""
    return TemporaryFile(dir=_scratch)


def path_of(file: IO[bytes]) -> str:
    """A path by which this process can open a file again, even one without a name."""
    return f"/dev/fd/{file.fileno()}"


def map_file(file: IO[bytes]) -> mmap.mmap:
    """Map a file for reading, in a way that `release` knows of."""
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if len(content) > HELD_BYTES:
        with _listing:
            _maps.add(content)
    return content


def release() -> None:
    """Give back the memory of the mapped pages that were read. Their arrays stay valid."""
    with _listing:
        for content in _maps:
            content.madvise(mmap.MADV_DONTNEED)


def trim() -> None:
    """Give freed memory back to the system, which glibc otherwise keeps for each thread."""
    gc.collect()
    release()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


class Store:
    """Holds finished arrays: in memory while it has room, and then in scratch files."""

    def __init__(self, room: int = HELD_BYTES) -> None:
        self._room, self._lock = room, threading.Lock()
        self._file: IO[bytes] | None = None

    def keep(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the array, or an equal one on disk that cannot be changed."""
        return self._kept(values, lambda: values, [values])

    def product(self, matrix: NDArray[Any], factors: NDArray[Any]) -> NDArray[Any]:
        """Keep a matrix times some factors, without ever holding a large one whole."""

        def slices() -> Iterator[NDArray[Any]]:
            for rows in np.array_split(matrix, 1 + matrix.nbytes // HELD_BYTES):
                yield rows * factors
                release()

        return self._kept(matrix, lambda: matrix * factors, slices())

    def _kept(
        self, like: NDArray[Any], whole: Callable[[], NDArray[Any]], parts: Iterable[NDArray[Any]]
    ) -> NDArray[Any]:
        size = like.nbytes
        with self._lock:
            if size <= self._room or size < _LEAST_SPILLED_BYTES:
                self._room -= size
                return whole()
            if self._file is None or self._file.tell() + size > len(self._content):
                self._file = scratch_file()
                weakref.finalize(self, self._file.close)
                self._file.truncate(max(size, _FILE_BYTES))
                self._content: mmap.mmap = map_file(self._file)
            start = self._file.tell()
            self._file.writelines(np.ascontiguousarray(x, like.dtype).data for x in parts)
            self._file.write(bytes(-size % 64))
            self._file.flush()
            return np.frombuffer(self._content, like.dtype, like.size, start).reshape(like.shape)
