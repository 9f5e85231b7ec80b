"""Hashes the files that a run reads, and copies the small ones into its directory."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pipeline.util.files import replacing, sha256

# Settings up to this size, such as a layer config, are copied into the run directory.
MOST_COPIED_BYTES = 2**22


class Input:
    """An input is the file `path`, or the `files` that a folder or a list stands for."""

    def __init__(self, path: Path, files: Sequence[Path] = ()) -> None:
        self.path = path.resolve()
        self._typed = path
        self._files = list(files) or [path]
        self._single = self._files == [path]
        self._seen: list[tuple[int, ...]] | None = self._stamps()
        self.copy: str | None = None
        """This is the input's path within the run directory, if that holds it."""

    def digest(self) -> str:
        """Return the SHA-256. A folder's covers its files' names too: labels come from those."""
        if self._single:
            return sha256(self._files[0])
        inside = (file for file in self._files if file.is_relative_to(self._typed))
        names = [file.relative_to(self._typed).as_posix() for file in inside]
        return hashlib.sha256(ascii([sha256(*self._files), names]).encode()).hexdigest()

    def _stamps(self) -> list[tuple[int, ...]] | None:
        with suppress(OSError):
            return [(s.st_size, s.st_mtime_ns, s.st_ino) for s in map(os.stat, self._files)]
        return None

    def changed(self) -> bool:
        """Tell whether the input was written to after the run began to read it."""
        return self._stamps() != self._seen

    def keep(self, key: str, directory: Path, travels: bool) -> None:
        """Note where the run directory holds the input, after copying it there if it travels."""
        if self.path.is_relative_to(directory.resolve()):
            self.copy = self.path.relative_to(directory.resolve()).as_posix()
        elif travels and self._is_small():
            self.copy = f"inputs/{key}{self._files[0].suffix}"
            (directory / "inputs").mkdir(parents=True, exist_ok=True)
            with replacing(directory / self.copy) as partial:
                shutil.copyfile(self.path, partial)

    def _is_small(self) -> bool:
        return (
            self._single and self.path.is_file() and self.path.stat().st_size <= MOST_COPIED_BYTES
        )
