"""Lists the files that a run wrote, so that the next run can tell them from the user's own."""

import json
import os
from contextlib import suppress
from pathlib import Path

from pipeline.errors import UserError
from pipeline.util.files import sha256

NAME = ".circle-quant.files"


class DirectoryError(UserError):
    """A run may not use its directory, or a file's name in it."""


def foreign(path: Path) -> DirectoryError:
    return DirectoryError(
        f"The run would overwrite {path}, which no run wrote, or which has been changed since. "
        "Move it, or choose another directory (hydra.run.dir or hydra.sweep.dir)."
    )


def lies_in(path: Path, directory: Path) -> bool:
    """Tell whether a path is below a resolved directory, with no link or `..` on the way."""
    return directory in path.parents and os.path.realpath(path) == str(path)


class Ledger:
    """A hidden file with a line of JSON, `[kind, name, value]`, for each file and inner run.

    A line is added before its file appears, so the list is whole even if the run is killed.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.path = self.directory / NAME

    def add_file(self, path: Path, digest: str = "") -> None:
        """List a file. One without a digest, such as a log, is the run's whatever it holds."""
        self._add("file", path, digest)

    def add_run(self, path: Path, label: str) -> None:
        """List the directory of a run that this one starts, such as a sweep's job."""
        self._add("run", path.resolve(), label)

    def admit(self, path: Path, content: Path) -> None:
        """List a file that is about to get this content, unless it is the user's."""
        if os.path.lexists(path) and not self.files(path):
            raise foreign(path)
        self.add_file(path, sha256(content))

    def files(self, *only: Path) -> list[Path]:
        """Return the listed files that are still as they were written: all, or `only` these."""
        digests: dict[Path, set[str]] = {}
        for path, digest in self._entries("file"):
            if (path in only or not only) and lies_in(path, self.directory) and path.is_file():
                digests.setdefault(path, set()).add(digest)
        return [path for path, known in digests.items() if "" in known or sha256(path) in known]

    def runs(self) -> dict[Path, str]:
        """Return the inner runs' directories, each with the label of the first to ask for it."""
        return dict(reversed(self._entries("run")))

    def _add(self, kind: str, path: Path, value: str) -> None:
        with self.path.open("a", encoding="ascii") as file:
            file.write(json.dumps([kind, os.path.relpath(path, self.directory), value]) + "\n")

    def _entries(self, wanted: str) -> list[tuple[Path, str]]:
        entries = []
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with suppress(ValueError, TypeError, RecursionError):  # It may be cut off.
                kind, name, value = json.loads(line)
                if kind == wanted and "\0" not in name:
                    entries.append((Path(os.path.normpath(self.directory / name)), str(value)))
        return entries
