"""Writes files so that they appear whole or not at all, and hashes files."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

SCRATCH_NAME = r"\.circle-quant-[0-9a-f]+\.partial"
"""This pattern matches the hidden file that a process leaves if it is killed while writing."""

Guard = Callable[[Path, Path], None]
"""A guard is given a file's path and its new content's, and raises to keep the old file."""
guards: dict[Path, Guard] = {}
"""These are the resolved directories that runs of this process hold."""


@contextmanager
def guarded(directory: Path, guard: Guard) -> Iterator[None]:
    """Have `replacing` ask the guard about each file under this directory."""
    guards[directory := directory.resolve()] = guard
    try:
        yield
    finally:
        del guards[directory]


@contextmanager
def replacing(path: Path, *, ask: bool = True) -> Iterator[Path]:
    """Give a scratch path that becomes `path` if the block ends without an error.

    The guard of the nearest directory above it, if any, is asked first.
    """
    scratch = path.with_name(f".circle-quant-{os.urandom(8).hex()}.partial")
    try:
        yield scratch
        for folder in path.absolute().parents if ask else ():
            if guard := guards.get(folder.resolve()):
                guard(path.parent.resolve() / path.name, scratch)
                break
        scratch.replace(path)
    except OSError as error:
        if error.errno and str(error.filename) in ("None", str(scratch)):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def sha256(*paths: Path) -> str:
    """Return the SHA-256 of one file, or that of several files' hashes in order."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests[0] if len(paths) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
