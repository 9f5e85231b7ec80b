"""Reads ONE's files of raw bytes: a list of them, or a directory."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path, PureWindowsPath

import numpy as np

from pipeline.errors import UserError, some
from pipeline.formats.datasets.dataset import Dataset
from pipeline.formats.datasets.inputs import Input, Inputs, Unfit
from pipeline.formats.datasets.paths import folded, read_text
from pipeline.graph import Array

_WORD = re.compile(r"""[^\s,;"]+""")
# The most words that one path of a list can have.
_MOST_WORDS = 32


def _size(item: Input) -> int:
    return item.tensor.size * item.tensor.dtype.numpy.itemsize


def from_bytes(item: Input, values: Array) -> Array:
    """View the bytes of `values` in the input's own type, and the shape that the model stores."""
    content, dtype = values.reshape(-1).view(np.uint8), item.tensor.dtype.numpy
    shape = item.tensor.shape
    if len(content) != _size(item):
        raise Unfit(
            f"has {len(content):,} bytes for {item}, which takes {_size(item):,} "
            f"({item.tensor.dtype} {list(shape)})."
        )
    return (content != 0 if dtype.kind == "b" else content.view(dtype)).reshape(shape)


def _read(paths: Sequence[Path], inputs: Inputs) -> list[Array]:
    """Read a sample from a file for each input, or from one that joins them."""
    pieces = [np.fromfile(path, np.uint8) for path in paths]
    if len(pieces) < len(inputs):
        ends = np.cumsum(list(map(_size, inputs)))
        if len(pieces[0]) != ends[-1]:
            sizes = some(f"{_size(item):,} for {item}" for item in inputs)
            raise Unfit(f"has {len(pieces[0]):,} bytes, and the model takes {sizes}, joined.")
        pieces = np.split(pieces[0], ends[:-1])
    return list(map(from_bytes, inputs, pieces))


def open_directory(folder: Path, files: Sequence[Path], inputs: Inputs) -> Dataset:
    names = [path.name for path in files]
    return Dataset(
        str(folder), len(files), lambda i: _read([files[i]], inputs), names=names, files=files
    )


def open_list(path: Path, inputs: Inputs) -> Dataset:
    finder, records, names = _Finder(path.parent), [], []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not _WORD.search(line) or (line.lstrip().startswith("#") and not finder.split(line)[0]):
            continue
        paths, rest = finder.split(line)
        if rest:
            raise UserError(
                f"{path}, line {number}: there is no file {rest[:200]!r}, in the working "
                "directory or beside the list."
            )
        if len(paths) not in (1, len(inputs)):
            raise UserError(
                f"{path}, line {number} names {len(paths)} files. Give one for each input of the "
                f"model ({len(inputs)}), or one that joins them."
            )
        records.append(paths)
        names.append(f"line {number}")
    files = [path, *(file for record in records for file in record)]
    return Dataset(
        str(path), len(records), lambda i: _read(records[i], inputs), names=names, files=files
    )


class _Finder:
    """Finds a list's files: from the working directory, as ONE does, or else beside the list."""

    def __init__(self, folder: Path) -> None:
        self.bases, self.listing = (Path.cwd(), folder.absolute()), cache(_listing)

    def split(self, line: str) -> tuple[list[Path], str]:
        """Split a line into its files and the rest. Paths may hold spaces: the longest wins."""
        words, at = list(_WORD.finditer(line)), 0
        paths: list[Path] = []
        while at < len(words):
            ends = range(min(at + _MOST_WORDS, len(words)), at, -1)
            names = [(end, line[words[at].start() : words[end - 1].end()]) for end in ends]
            tries = ((end, find(name)) for find in (self.exact, self.loose) for end, name in names)
            end, path = next((pair for pair in tries if pair[1]), (at, None))
            if path is None:
                return paths, line[words[at].start() :].strip()
            paths.append(path)
            at = end
        return paths, ""

    def exact(self, name: str) -> Path | None:
        paths = (base / os.path.expanduser(name) for base in self.bases)  # noqa: PTH111
        return next(filter(os.path.isfile, paths), None)

    def loose(self, name: str) -> Path | None:
        """Find a file as Windows would: with backslashes, and in any letter case."""
        for path in self.bases:
            for part in PureWindowsPath(name.strip("'").replace("\\", "/")).parts:
                matches = self.listing(path).get(folded(part), [])
                path /= matches[0] if len(matches) == 1 else part.replace("\\", "/")
            if os.path.isfile(path):  # noqa: PTH113 - also takes a name that is too long
                return path
        return None


def _listing(folder: Path) -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    if os.path.isdir(folder) and os.access(folder, os.R_OK):  # noqa: PTH112
        for path in folder.iterdir():
            spellings.setdefault(folded(path.name), []).append(path.name)
    return spellings
