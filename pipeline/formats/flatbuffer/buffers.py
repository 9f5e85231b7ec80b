"""Collects the buffers of a file that is being written."""

import zlib
from collections.abc import Callable

from pipeline.graph import Array
from pipeline.util.mapped import Store, release

ALIGNMENT = 16
# Reading a buffer of this size is worth giving its pages back.
_LARGE = 2**18


class Buffers:
    """Collects the bytes that follow the tables. Equal constants share them."""

    def __init__(self) -> None:
        self.contents: list[Array] = []
        self.starts: list[int] = []
        self.end = 0
        self.known: dict[tuple[int, ...], int] = {}
        self._packed: dict[tuple[int, ...], int | None] = {}
        self._store = Store()

    def packed(self, pack: Callable[[], Array], *arrays: Array | None) -> int | None:
        """The index of what `pack` makes of some arrays, which is made once for all their uses."""
        key = tuple(map(id, arrays))
        if key not in self._packed:
            self._packed[key] = self.index(self._store.keep(pack()))
        return self._packed[key]

    def index(self, content: Array) -> int | None:
        if not len(content):
            return None
        if len(content) > _LARGE:
            release()
        # A few bytes tell most contents apart; the rest are hashed whole.
        key: tuple[int, ...] = len(content), hash(content[:: len(content) // 256 | 1].tobytes())
        while index := self.known.get(key):
            if _same(self.contents[index - 1], content):
                return index
            key = *key, zlib.crc32(content.data)
        self.contents.append(content)
        self.starts.append(self.end + 4 + -(self.end + 4) % ALIGNMENT)
        self.end = self.starts[-1] + len(content)
        self.known[key] = len(self.contents)
        return len(self.contents)


def _same(a: Array, b: Array, step: int = 2**20) -> bool:
    if a.ctypes.data == b.ctypes.data:
        return True
    pieces = (slice(start, start + step) for start in range(0, len(a), step))
    return all(a[piece].tobytes() == b[piece].tobytes() for piece in pieces)
