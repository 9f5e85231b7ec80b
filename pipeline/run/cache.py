"""Keeps the results of expensive steps between runs, under a hash of what they came from."""

import io
import os
import re
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import numpy as np

from pipeline.config import CacheConfig
from pipeline.errors import UserError
from pipeline.graph import Array
from pipeline.util.files import SCRATCH_NAME, replacing

Arrays = Mapping[str, Array]

# Trimming lists the folder, which must stay quick however small the entries are.
MOST_ENTRIES = 20_000
# An entry, or the scratch file of one. `cache.dir` may hold the user's own files too.
_OURS = re.compile(rf"[0-9a-f]{{64}}\.entry|{SCRATCH_NAME}")


def write_npz(path: Path, arrays: Arrays, comment: bytes = b"") -> None:
    """Write arrays of any name, which `numpy.savez` cannot, as an .npz file."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, values, allow_pickle=False)


class Cache:
    """Stores arrays on disk. Entries appear by rename and carry checksums, so jobs need no lock."""

    def __init__(self, config: CacheConfig) -> None:
        if config.max_bytes < 0:
            raise UserError(f"cache.max_bytes is {config.max_bytes}. Give 0 or more.")
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        self.folder = Path(config.dir or home / "circle-quant").expanduser().absolute()
        self.enabled, self.max_bytes = config.enabled, config.max_bytes
        self.hits = self.misses = 0
        self._written: list[Path] = []

    def memo(self, key: Callable[[], str | None], compute: Callable[[], Arrays]) -> Arrays:
        """Return the arrays under a key, or compute them, and store them unless it is None."""
        name = key() if self.enabled else None
        if name is None:
            return compute()
        path = self.folder / f"{name}.entry"
        if (stored := _read(path)) is not None:
            self.hits += 1
            with suppress(OSError):
                os.utime(path)
            return stored
        self.misses += 1
        arrays = {name: np.asarray(values) for name, values in compute().items()}
        if sum(values.nbytes for values in arrays.values()) < self.max_bytes:
            # A cache that cannot be written only costs time.
            with suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
                with replacing(path, ask=False) as partial:  # It may lie in a run's directory.
                    write_npz(partial, arrays, _label(path, len(arrays)))
                self._written.append(path)
        return arrays

    def take_back(self) -> None:
        """Remove what this run stored."""
        _remove(self._written)

    def trim(self) -> None:
        """Remove the entries used longest ago until the rest fit the limit."""
        if not self.misses:
            return
        files = []
        with suppress(OSError), os.scandir(self.folder) as listing:
            for file in listing:
                with suppress(OSError):  # Another job may have removed it.
                    if _OURS.fullmatch(file.name):
                        files.append((file.stat().st_mtime, file.stat().st_size, file.name))
        files.sort(reverse=True)
        totals = accumulate(size for _, size, _ in files[:MOST_ENTRIES])
        kept = sum(total <= self.max_bytes for total in totals)
        _remove([self.folder / name for _, _, name in files[kept:]])


def _label(path: Path, count: int) -> bytes:
    """Say whose entry this is and how many arrays it has, which zip's checksums leave out."""
    return f"{path.stem} {count}".encode()


def _read(path: Path) -> Arrays | None:
    """Read an entry, or return None for a missing or damaged one, whatever zipfile raises."""
    with suppress(Exception), zipfile.ZipFile(path) as entry:
        # Reading a member whole checks its checksum before numpy trusts its header.
        members = {name.removesuffix(".npy"): entry.read(name) for name in entry.namelist()}
        if entry.comment == _label(path, len(members)):
            read = np.lib.format.read_array
            return {name: read(io.BytesIO(content)) for name, content in members.items()}
    return None


def _remove(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
