"""Reads and writes the zip archive of label maps and vocabularies appended to a model."""

import re
import zipfile
import zlib
from typing import IO

from pipeline.formats.flatbuffer.integrity import corrupt
from pipeline.formats.flatbuffer.limits import MAX_ATTACHED_BYTES, check_limit

Files = tuple[tuple[str, bytes], ...]
# The start of a member that is stored or deflated.
_MEMBER = re.compile(rb"PK\x03\x04[\x0a\x14\x2d]\x00..[\x00\x08]\x00", re.DOTALL)
_SEARCHED_BYTES = 2**24


def read_attachments(file: IO[bytes], *, expected: bool) -> Files:
    """Read the appended files. If they are `expected`, an archive without its end is cut off."""
    try:
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, OSError):
        file.seek(max(file.seek(0, 2) - _SEARCHED_BYTES, 0))
        if expected and _MEMBER.search(file.read()):
            raise corrupt("the files appended to the model are cut off") from None
        return ()
    members = archive.infolist()
    check_limit("the appended files' size", sum(m.file_size for m in members), MAX_ATTACHED_BYTES)
    try:
        return tuple((member.filename, archive.read(member)) for member in members)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise corrupt(f"the files appended to the model cannot be read ({error})") from error


def append_attachments(file: IO[bytes], files: Files) -> None:
    if files:
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in files:
                archive.writestr(zipfile.ZipInfo(name), content)


def attachments_size(files: Files) -> int:
    """Count the archive's bytes: each member has two headers with its name, and there is an end."""
    members = sum(76 + 2 * len(name.encode()) + len(content) for name, content in files)
    return members and members + 22
