"""Results of expensive steps, kept between runs under a hash of what they came from."""

import io
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from pipeline.config import CacheConfig
from pipeline.files import replacing
from pipeline.graph import Array

Arrays = Mapping[str, Array]


class Cache:
    """Entries appear by rename and carry checksums, so parallel jobs need no lock."""

    def __init__(self, config: CacheConfig) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = Path(config.dir).expanduser() if config.dir else home / "circle-quant"
        self.enabled, self.max_bytes = config.enabled, config.max_bytes
        self.hits = self.misses = 0

    def memo(self, key: Callable[[], str], compute: Callable[[], Arrays]) -> Arrays:
        if not self.enabled:
            return compute()
        path = self.folder / f"{key()}.entry"
        # A missing or damaged entry is a miss.
        with suppress(OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile):
            with zipfile.ZipFile(path) as entry:
                found = {name: _read(entry, name) for name in entry.namelist()}
                whole = entry.comment == b"%d" % len(found)
            if whole:
                path.touch()
                self.hits += 1
                return found
        self.misses += 1
        arrays = compute()
        # A cache that cannot be written only costs time.
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial, zipfile.ZipFile(partial, "w") as entry:
                entry.comment = b"%d" % len(arrays)
                for name, values in arrays.items():
                    with entry.open(name, "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, np.asarray(values), allow_pickle=False)
        return arrays

    def trim(self) -> None:
        """Remove the entries used longest ago until the rest fit the limit."""
        if not self.misses:
            return
        entries = []
        for path in self.folder.glob("*.entry*"):
            with suppress(OSError):
                entries.append((path.stat(), path))
        total = 0
        for stat, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total += stat.st_size
            if total > self.max_bytes:
                with suppress(OSError):
                    path.unlink()


def _read(entry: zipfile.ZipFile, name: str) -> Array:
    """Reading a member whole checks its checksum before numpy trusts its header."""
    return np.lib.format.read_array(io.BytesIO(entry.read(name)), allow_pickle=False)
