"""Collects the buffers of a file that is being written."""

import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from pipeline.graph import Array
from pipeline.util.mapped import HELD_BYTES, release

ALIGNMENT = 16
# Reading a buffer of this size is worth giving its pages back.
_LARGE = 2**18


class Packing(NamedTuple):
    """How a content becomes the bytes of its buffer, which happens only as it is written."""

    pack: Callable[[], Array]
    size: int
    key: Hashable = None
    """Whatever else the bytes depend on."""


class Buffers:
    """Collects the bytes that follow the tables. Equal constants share them."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.sizes: list[int] = []
        self.end = 0
        self._contents: list[tuple[Array, Packing | None]] = []
        self._known: dict[tuple[Hashable, ...], int] = {}

    def index(self, content: Array, packing: Packing | None = None) -> int | None:
        if not len(content):
            return None
        if len(content) > _LARGE:
            release()
        # A few bytes tell most contents apart; the rest are hashed whole.
        few = hash(content[:: len(content) // 256 | 1].tobytes())
        key: tuple[Hashable, ...] = len(content), few, packing and packing[1:]
        while index := self._known.get(key):
            if _same(self._contents[index - 1][0], content):
                return index
            key = *key, zlib.crc32(content.data)
        self._contents.append((content, packing))
        self.starts.append(self.end + 4 + -(self.end + 4) % ALIGNMENT)
        self.sizes.append(packing.size if packing else len(content))
        self.end = self.starts[-1] + self.sizes[-1]
        self._known[key] = len(self.starts)
        return len(self.starts)

    @property
    def size(self) -> int:
        # XNNPACK may read a little past the end of a buffer.
        return self.end + ALIGNMENT + -self.end % ALIGNMENT

    def chunks(self) -> Iterator[bytes | memoryview]:
        """Yield each buffer: aligned, and after its length."""
        end = 0
        for start, (content, packing) in zip(self.starts, self._contents, strict=True):
            stored = packing.pack() if packing else content
            yield bytes(start - 4 - end) + (len(stored) % 2**32).to_bytes(4, "little")
            for at in range(0, len(stored), HELD_BYTES):
                yield stored[at : at + HELD_BYTES].data
                if len(content) > _LARGE:
                    release()
            end = start + len(stored)
        yield bytes(self.size - end)


def _same(a: Array, b: Array, step: int = 2**20) -> bool:
    if a.ctypes.data == b.ctypes.data:
        return True
    pieces = (slice(start, start + step) for start in range(0, len(a), step))
    return all(a[piece].tobytes() == b[piece].tobytes() for piece in pieces)
