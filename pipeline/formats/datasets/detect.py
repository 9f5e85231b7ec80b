"""Tells a data set's format from its path."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pipeline.config.data import DataFormat
from pipeline.errors import UserError
from pipeline.formats.datasets.function import REFERENCE

_IMAGES = ".png .jpg .jpeg .jfif .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pbm .pnm"
_IN_FOLDERS = {
    **dict.fromkeys(_IMAGES.split(), DataFormat.images),
    **dict.fromkeys((".npy", ".npz"), DataFormat.npy),
}
_FILES = {
    ".npz": DataFormat.npz,
    ".npy": DataFormat.npy,
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), DataFormat.h5),
    **dict.fromkeys((".txt", ".list", ".lst", ".filelist", ".csv", ""), DataFormat.list),
}
_STARTS = {b"PK\3\4": DataFormat.npz, b"\x93NUM": DataFormat.npy, b"\x89HDF": DataFormat.h5}
# Beside samples, these are notes and labels.
_TEXT = {".txt", ".md", ".csv", ".json", ".yaml", ".py", ".yml", ".xml", ".jsonl", ".tsv"}


def names_function(text: str) -> bool:
    return bool(REFERENCE.fullmatch(text)) and not os.path.lexists(text)


def file_format(path: Path, key: str) -> DataFormat:
    with path.open("rb") as file:
        kind = _STARTS.get(file.read(4)) or _FILES.get(path.suffix.lower())
    if kind is None:
        raise UserError(
            f"{key}: cannot tell the format of {path}. Give an .npz, .npy or .h5 file, a list of "
            "raw files, a folder, or file.py:function; or set "
            f"{key.removesuffix('path')}format."
        )
    return kind


def _kind_of(path: Path) -> DataFormat:
    """Return the format of a folder of files like this one."""
    return _IN_FOLDERS.get(path.suffix.lower(), DataFormat.dir)


def _base(path: Path) -> str:
    """Return the name that a photo shares with its annotations, as in a.jpg and a.jpg.pts."""
    return path.name.partition(".")[0]


def sample_files(folder: Path, files: Sequence[Path], kind: DataFormat) -> list[Path]:
    if kind is not DataFormat.dir:
        return [path for path in files if _kind_of(path) is kind]
    top = [path for path in files if path.parent == folder]
    return [path for path in top if path.suffix.lower() not in _TEXT] or top


def folder_format(folder: Path, files: Sequence[Path]) -> DataFormat:
    """Return the format that most of a folder's files have, leaving out annotations."""
    photos = {_base(path) for path in files if _kind_of(path) is DataFormat.images}

    def may_be_raw(path: Path) -> bool:
        return path.parent == folder and not (path.suffix.lower() in _TEXT or _base(path) in photos)

    kinds = Counter(
        _kind_of(p) for p in files if _kind_of(p) is not DataFormat.dir or may_be_raw(p)
    )
    return max(
        kinds, key=lambda kind: (kinds[kind], kind is not DataFormat.dir), default=DataFormat.dir
    )
