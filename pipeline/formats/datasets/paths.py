"""Lists the files of a folder, and reads the text files that name them."""

import os
import re
import unicodedata
from pathlib import Path

from pipeline.errors import UserError

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__"}


def files_in(folder: Path, *, deep: bool = True) -> list[Path]:
    """List files, 2 before 10, less hidden ones and file managers' clutter. Links are followed."""
    files, seen = [], {folder.resolve()}
    waiting = [folder]
    while waiting:
        for path in sorted(waiting.pop().iterdir()):
            if path.name.startswith(".") or path.name.casefold() in _CLUTTER:
                continue
            if not path.is_dir():
                if not path.is_file():
                    raise UserError(f"{path} is a broken link, or not a regular file.")
                files.append(path)
            elif deep and path.resolve() not in seen:
                seen.add(path.resolve())
                waiting.append(path)
    return sorted(files, key=lambda path: (list(map(_natural, path.parts)), path))


def _natural(name: str) -> list[str | int]:
    pieces = re.split(r"([0-9]+)", name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


def folded(name: str) -> str:
    """Fold a path's slashes, letter case and accents' encoding, to compare it on any system."""
    return unicodedata.normalize("NFKC", os.path.normpath(name.replace("\\", "/"))).casefold()


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it with that encoding.") from error
