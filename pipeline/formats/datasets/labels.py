"""Class labels for the files of a folder: from a table, or from their subfolders."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pipeline.errors import UserError, some
from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.paths import folded, read_text
from pipeline.graph import Array

_WHOLE = re.compile(r"\+?(-?[0-9]{1,9})([.,]0{1,2})?")
_HEADINGS = {"label", "labels", "class", "classid", "classindex", "category", "target", "y"}


def folder_labels(folder: Path, files: Sequence[Path], inputs: Inputs) -> Array | None:
    """The subfolder of each file names its class."""
    parts = [path.relative_to(folder).parts for path in files]
    if all(len(own) == 1 for own in parts):
        return None
    if loose := [own[0] for own in parts if len(own) == 1]:
        inputs.note(f"{folder} gives no labels, since {some(loose, 3)} is in no class's subfolder.")
        return None
    return _numbered([own[0] for own in parts], inputs, folder)


def table_labels(table: Path, folder: Path, files: Sequence[Path], inputs: Inputs) -> Array | None:
    """A CSV file has a row for each file, with its name and its label."""
    index, text = _Index(folder, files), read_text(table)
    tables = [_rows(text, delimiter, table) for delimiter in ",;\t|"]
    # The right delimiter and column are those with which the most cells name a file.
    hits = Counter(
        (which, column)
        for which, rows in enumerate(tables)
        for _, row in rows
        for column, cell in enumerate(row)
        if len(row) > 1 and index.find(cell) is not None
    )
    if not hits:
        raise UserError(
            f"{table} names no file of {folder}. Give it rows such as {files[0].name},3"
        )
    which, names = max(hits, key=lambda key: (hits[key], _suffixed(tables[key[0]], key[1])))
    rows = [
        (n, row, index.find(row[names]) if names < len(row) else None) for n, row in tables[which]
    ]
    start = next(at for at, (*_, file) in enumerate(rows) if file is not None)
    body = [(line, row, file) for line, row, file in rows if file is not None]
    column = _label_column(table, rows[start - 1][1] if start else [], [r[1] for r in body], names)
    found: dict[int, str] = {}
    for line, row, file in body:
        if (label := "".join(row[column : column + 1])) and found.setdefault(file, label) != label:
            raise UserError(
                f"{table}, line {line}: {row[names]} has the labels {found[file]} and {label}."
            )
    if missing := [path.relative_to(folder) for at, path in enumerate(files) if at not in found]:
        raise UserError(f"{table} has no label for {some(missing, 3)}. Give each file a row.")
    return _numbered([found[at] for at in range(len(files))], inputs, table)


def _rows(text: str, delimiter: str, table: Path) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UserError(f"{table}, line {reader.line_num}: {error}.") from error
    return [(line, row) for line, row in rows if any(row)]


def _suffixed(rows: list[tuple[int, list[str]]], column: int) -> int:
    """Breaks a tie between 3.png and a row number or label that is also a file's stem."""
    return sum("." in "".join(row[column : column + 1]) for _, row in rows)


def _label_column(table: Path, header: list[str], body: list[list[str]], names: int) -> int:
    filled = {column for row in body for column, cell in enumerate(row) if cell} - {names}
    headings = [re.sub(r"[\W_]", "", cell).casefold() for cell in header]
    titled = {column for column, heading in enumerate(headings) if heading in _HEADINGS}
    for candidates in (filled & titled, filled):
        if len(candidates) == 1:
            return candidates.pop()
    raise UserError(f"{table}: cannot tell which column holds the labels. Head it 'label'.")


class _Index:
    """Finds a file by its path or its name, with or without the suffix, where that is unique."""

    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self.exact = {path.relative_to(folder).as_posix(): at for at, path in enumerate(files)}
        self.known: dict[str, int | None] = {}
        for name, at in self.exact.items():
            path = Path(folded(name))
            for key in {str(path), str(path.with_suffix("")), path.name, path.stem}:
                self.known[key] = None if key in self.known else at
        self.prefixes = [
            folded(str(base)) + "/" for base in (folder.absolute(), folder, folder.name)
        ]

    def find(self, cell: str) -> int | None:
        if cell in self.exact:
            return self.exact[cell]
        name = folded(cell)
        tries = (self.known.get(name.removeprefix(prefix)) for prefix in ("", *self.prefixes))
        return next((at for at in tries if at is not None), None)


def _numbered(labels: list[str], inputs: Inputs, where: Path) -> Array | None:
    """Numbers stand for themselves. Names count in alphabetical order, as Keras's loader has it."""
    numbers = [_WHOLE.fullmatch(label) for label in labels]
    if all(numbers):
        return np.array([int(match[1]) for match in numbers if match])
    order = {name: number for number, name in enumerate(sorted(set(labels)))}
    outputs = inputs.model.main.outputs
    classes = outputs[0].shape[-1] if outputs and outputs[0].shape else 0
    if len(order) != classes:
        inputs.note(
            f"The labels of {where} are not used: they name {len(order)} classes "
            f"({some(order, 3)}), and the model has {classes}. Label by class number instead."
        )
        return None
    return np.array([order[label] for label in labels])
