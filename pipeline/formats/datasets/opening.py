"""Opens a data set with the reader of its format."""

from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.config.data import DataFormat
from pipeline.errors import UserError, some
from pipeline.formats.datasets import detect
from pipeline.formats.datasets.dataset import Dataset
from pipeline.formats.datasets.function import open_function
from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.labels import folder_labels, read_table
from pipeline.formats.datasets.numpy_files import open_npy, open_npz
from pipeline.formats.datasets.numpy_folder import open_numpy_folder
from pipeline.formats.datasets.paths import files_in
from pipeline.formats.datasets.preprocessing import Preprocessing
from pipeline.formats.datasets.raw import open_directory, open_list


@dataclass(frozen=True)
class Request:
    """A request holds what the config says about one data set."""

    key: str
    path: str
    format: DataFormat
    preprocessing: Preprocessing
    labels_file: Path | None = None
    most: int | None = None


def open_dataset(request: Request, inputs: Inputs) -> tuple[Dataset, DataFormat]:
    """Return the samples as they are stored, and their format."""
    text, kind = request.path, request.format
    path, guess = Path(text).expanduser(), kind is DataFormat.auto
    if kind is DataFormat.callable or (guess and detect.names_function(text)):
        dataset, kind = open_function(text, inputs, request.most), DataFormat.callable
    elif not text or not path.exists():
        raise UserError(f"{request.key}: there is no file or folder {text!r}.")
    elif path.is_dir():
        return _open_folder(path, request, inputs)
    else:
        kind = detect.file_format(path, request.key) if guess else kind
        dataset = _open_file(path, kind, request, inputs)
    if request.labels_file:
        raise _unlabelled(request)
    return dataset, kind


def _open_file(path: Path, kind: DataFormat, request: Request, inputs: Inputs) -> Dataset:
    if kind is DataFormat.npz:
        return open_npz(path, inputs)
    if kind is DataFormat.npy:
        return open_npy({"array": path}, inputs, str(path))
    if kind is DataFormat.list:
        return open_list(path, inputs)
    if kind is DataFormat.h5:
        from pipeline.formats.datasets.hdf5 import open_hdf5

        return open_hdf5(path, inputs)
    raise UserError(f"{request.key}: the format {kind} needs a folder, and {path} is a file.")


def _open_folder(folder: Path, request: Request, inputs: Inputs) -> tuple[Dataset, DataFormat]:
    kind: DataFormat = DataFormat.npy if request.format is DataFormat.npz else request.format
    if kind not in (DataFormat.auto, DataFormat.npy, DataFormat.images, DataFormat.dir):
        raise UserError(f"{request.key}: the format {kind} needs a file, and {folder} is a folder.")
    listed = files_in(folder, deep=kind is not DataFormat.dir)
    own = next((p for p in listed if p.parent == folder and p.name.lower() == "labels.csv"), None)
    table = request.labels_file or own
    listed = [p for p in listed if p != own and not (table and p.absolute() == table.absolute())]
    kind = detect.folder_format(folder, listed) if kind is DataFormat.auto else kind
    if not (files := detect.sample_files(folder, listed, kind)):
        raise UserError(f"{request.key}: the folder {folder} holds no samples.")
    labels = None
    if table:
        files, labels = read_table(table, folder, files, inputs)
    if skipped := sorted(set(listed) - set(files)):
        names = some((path.relative_to(folder) for path in skipped), 3)
        inputs.note(f"These files of {folder} are not taken as samples: {names}.")
    one_each = True
    if kind is DataFormat.images:
        from pipeline.formats.datasets.images import open_images

        dataset = open_images(folder, files, inputs, request.preprocessing)
    elif kind is DataFormat.npy:
        dataset, one_each = open_numpy_folder(folder, files, inputs)
    else:
        dataset = open_directory(folder, files, inputs)
    if table and not one_each:
        raise _unlabelled(request)
    if table:
        return replace(dataset, labels=labels, files=[*files, own] if own else files), kind
    if one_each and dataset.labels is None:
        dataset = replace(dataset, labels=folder_labels(folder, files, inputs))
    return dataset, kind


def _unlabelled(request: Request) -> UserError:
    return UserError(
        f"A table of labels needs a folder with one file for each sample, and {request.key} is "
        f"not one. Put the labels in {request.path}, as an array named 'labels'."
    )
