"""Reads a folder of NumPy files, in any of the layouts that docs/data.md lists."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.errors import UserError, some
from pipeline.formats.datasets.binding import bind, by_name, labels_key
from pipeline.formats.datasets.dataset import Dataset, Rows
from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.memory import unpacked
from pipeline.formats.datasets.numpy_files import load_npy, load_npz, npy_rows, open_npy
from pipeline.graph import Array


def open_numpy_folder(folder: Path, files: Sequence[Path], inputs: Inputs) -> tuple[Dataset, bool]:
    """Open the folder, and tell whether each file is one sample, which a label can then name."""
    where = str(folder)
    if all(path.suffix.lower() == ".npz" for path in files):
        names = [path.relative_to(folder).as_posix() for path in files]
        dataset = _named(where, names, lambda index: load_npz(files[index]), inputs)
        return replace(dataset, files=files), True
    if archives := [path.name for path in files if path.suffix.lower() == ".npz"]:
        raise UserError(f"{folder} holds .npy files and also {some(archives, 3)}. Keep one kind.")
    top = {path.stem: path for path in files if path.parent == folder}
    labels = top.get(labels_key(top, inputs) or "")
    rest = [path for path in files if path != labels]
    groups: dict[str, dict[str, Path]] = {}
    for path in rest:
        groups.setdefault(path.parent.relative_to(folder).as_posix(), {})[path.stem] = path
    if set(groups) <= {"."} and (len(rest) < 2 or not inputs.one_each):
        return open_npy(top, inputs, where), False
    first = next(iter(groups.values()))
    if len(first) <= len(inputs) + 1 and "." not in groups and all(by_name(first, inputs, where)):
        samples = list(groups.values())
        dataset = _named(where, list(groups), lambda index: _loaded(samples[index]), inputs)
    elif inputs.one_each and not all(by_name(groups, inputs, where)):
        dataset = Dataset(
            where,
            len(rest),
            lambda index: [load_npy(rest[index])] * len(inputs),
            names=[path.relative_to(folder).as_posix() for path in rest],
            slow=True,
        )
        if labels is None:
            return replace(dataset, files=files), True
    else:
        dataset = _by_input(where, groups, inputs)
    return replace(
        dataset, files=files, labels=npy_rows(labels) if labels else dataset.labels
    ), False


def _loaded(paths: Mapping[str, Path]) -> dict[str, Array]:
    return {key: load_npy(path) for key, path in paths.items()}


def _named(
    where: str, names: list[str], load: Callable[[int], Mapping[str, Array]], inputs: Inputs
) -> Dataset:
    """Open a data set in which each sample has named arrays of its own."""

    def sample(index: int) -> tuple[list[Array], Array | None]:
        return unpacked(load(index), inputs, where)

    def label(index: int) -> Array:
        if (stored := sample(index)[1]) is None:
            raise UserError(f"{where}: {names[0]} has a label, and {names[index]} has none.")
        return stored

    labels = None if sample(0)[1] is None else Rows((len(names),), label)
    return Dataset(where, len(names), lambda index: sample(index)[0], labels, names, slow=True)


def _by_input(where: str, groups: Mapping[str, Mapping[str, Path]], inputs: Inputs) -> Dataset:
    """Open a folder with a subfolder for each input. Their files pair up in order."""
    columns = {key: list(paths.values()) for key, paths in groups.items()}
    keys = bind({key: load_npy(paths[0]).shape for key, paths in columns.items()}, inputs, where)
    labels, first = labels_key(groups, inputs), groups[keys[0]]
    for key in (*keys, *filter(None, [labels])):
        other = groups[key]
        shifted = first.keys() & other.keys() and first.keys() != other.keys()
        if shifted or len(first) != len(other):
            raise UserError(
                f"{where}: the subfolders {keys[0]} and {key} must hold the same samples, but "
                f"only one has {some(sorted(first.keys() ^ other.keys()), 3)}."
            )
    return Dataset(
        where,
        len(first),
        lambda index: [load_npy(columns[key][index]) for key in keys],
        Rows((len(first),), lambda index: load_npy(columns[labels][index])) if labels else None,
        [path.name for path in first.values()],
        slow=True,
    )
