"""Files that appear whole or not at all, and their hashes."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_DESCRIPTORS = Path("/proc/self/fd")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a scratch path that becomes `path` if the block ends without an error.

    On Linux the file has no name until it is whole, so even a killed process leaves nothing.
    """
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    unnamed = _unnamed_file(path.parent)
    scratch = partial if unnamed is None else _DESCRIPTORS / str(unnamed)
    try:
        yield scratch
        if unnamed is not None:
            # Only with a descriptor does Python call linkat, which follows the /proc link.
            os.link(scratch, partial, src_dir_fd=unnamed)
        partial.replace(path)
    except OSError as error:
        if error.errno and str(error.filename) in ("None", str(scratch), str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)
        if unnamed is not None:
            os.close(unnamed)


def _unnamed_file(folder: Path) -> int | None:
    """A descriptor, where the system and the file system offer such files."""
    if sys.platform == "linux" and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")


def sha256(*paths: Path) -> str:
    """Of one file, its SHA-256; of several, that of their hashes in order."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests[0] if len(paths) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
