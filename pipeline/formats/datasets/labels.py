"""Reads class labels from a CSV table or from subfolders, and holds labels to the model."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.errors import UserError, some
from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.paths import folded, read_text
from pipeline.graph import Array

# 1.000 may be a thousand, so it is no number here.
_NUMBER = re.compile(r"[+-]?\d{1,9}([.,]0{1,2})?|\d(\.\d+)?[eE]\+?0*\d")
# The likeliest first.
_HEADINGS = "label", "labels", "labelid", "classid", "classindex", "class", "target", "category"


def folder_labels(folder: Path, files: Sequence[Path], inputs: Inputs) -> Array | None:
    """Label each file by the name of its subfolder."""
    parts = [path.relative_to(folder).parts for path in files]
    if all(len(own) == 1 for own in parts):
        return None
    if loose := [own[0] for own in parts if len(own) == 1]:
        inputs.note(f"{folder} gives no labels, since {some(loose, 3)} is in no class's subfolder.")
        return None
    return numbered([own[0] for own in parts], inputs, folder)


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]
    files: list[Path | None]
    """Each cell names this file, or none."""

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def file(self, column: int) -> Path | None:
        return self.files[column] if column < len(self.files) else None


def read_table(
    table: Path, folder: Path, files: Sequence[Path], inputs: Inputs
) -> tuple[list[Path], Array | None]:
    """Return the files that are samples, and their labels.

    Files in a second column of names, such as masks, are no samples. Every other one needs a row.
    """
    index, text = _Index(folder, files), read_text(table)
    readings = [_rows(table, text, delimiter, index) for delimiter in ",;\t|"]
    columns = [
        (rows, column)
        for rows in readings
        for column in sorted({at for row in rows for at, file in enumerate(row.files) if file})
    ]
    if not columns:
        raise UserError(
            f"{table} names no file of {folder}. Give it rows such as {files[0].name},3"
        )
    rows, names = max(columns, key=lambda pair: _naming(*pair))
    body = {row.line: (row, file) for row in rows if (file := row.file(names))}
    above = [row for row in rows if row.line < min(body)]
    column = _label_column(above[-1].cells if above else [], [r for r, _ in body.values()], names)
    label_of: dict[Path, str] = {}
    for row, file in body.values():
        label = "" if column is None else _plain(row.cell(column))
        if column is not None and not label:
            raise UserError(f"{table}, line {row.line}: {row.cell(names)} has no label.")
        if label_of.setdefault(file, label) != label:
            raise UserError(
                f"{table}, line {row.line}: {row.cell(names)} has two labels, "
                f"{label_of[file]} and {label}."
            )
    named = {
        file
        for row, _ in body.values()
        for cell, file in zip(row.cells, row.files, strict=True)
        if "." in cell
    }
    if missing := [p.relative_to(folder) for p in files if p not in label_of and p not in named]:
        raise UserError(f"{table} has no row for {some(missing, 3)}. Give each file one.")
    samples = [path for path in files if path in label_of]
    if column is None:
        inputs.note(f"{table} gives no labels, since no column is headed 'label'.")
        return samples, None
    labels = numbered([label_of[path] for path in samples], inputs, table)
    odd = [row for row, file in body.values() if _whole(label_of[file]) is None]
    if labels is None and 2 * len(odd) <= len(body):
        raise UserError(
            f"{table}, line {odd[0].line}: the label {odd[0].cell(column)!r} is not a class "
            "number, as the others are. Write it in plain digits."
        )
    return samples, labels


def _plain(label: str) -> str:
    """Fold a label's letter case, so that Cat and cat are one class."""
    return unicodedata.normalize("NFKC", label).casefold()


def _rows(table: Path, text: str, delimiter: str, index: "_Index") -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UserError(f"{table}, line {reader.line_num}: {error}.") from error
    return [_Row(line, row, list(map(index.find, row))) for line, row in rows if any(row)]


def _naming(rows: list[_Row], column: int) -> tuple[int, int]:
    """Rate how well a column names the files. Suffixes break a tie with the rows' numbers."""
    hits = [row for row in rows if row.file(column)]
    return len({row.file(column) for row in hits}), sum("." in row.cell(column) for row in hits)


def _label_column(header: list[str], body: list[_Row], names: int) -> int | None:
    """Find the column with a label's heading, or else the only one beside the files' names."""
    filled = {column for row in body for column, cell in enumerate(row.cells) if cell} - {names}
    headings = {re.sub(r"[\W_]", "", cell).casefold(): at for at, cell in enumerate(header)}
    titled = (headings[name] for name in _HEADINGS if headings.get(name) in filled)
    return next(titled, min(filled) if len(filled) == 1 else None)


class _Index:
    """Finds a file by its path or its name, with or without the suffix, where that is unique."""

    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self.exact = {path.relative_to(folder).as_posix(): path for path in files}
        self.known: dict[str, Path | None] = {}
        for name, file in self.exact.items():
            path = Path(folded(name))
            for key in {str(path), str(path.with_suffix("")), path.name, path.stem}:
                self.known[key] = None if key in self.known else file
        bases = folder.absolute(), folder, folder.absolute().name
        self.prefixes = ["", *(folded(str(base)) + "/" for base in bases)]

    def find(self, cell: str) -> Path | None:
        if cell in self.exact:
            return self.exact[cell]
        name = folded(cell)
        return next(
            filter(None, (self.known.get(name.removeprefix(p)) for p in self.prefixes)), None
        )


def _whole(label: str) -> int | None:
    """Parse a class number, also as spreadsheets and numpy.savetxt write one."""
    number = float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else 0.5
    return int(number) if number.is_integer() else None


def numbered(labels: list[str], inputs: Inputs, where: Path) -> Array | None:
    """Number the labels. Class names count in sorted order, as in Keras and torchvision."""
    if None not in (numbers := list(map(_whole, labels))):
        return np.array(numbers)
    order = {name: number for number, name in enumerate(sorted(set(labels)))}
    if len(order) != (classes := _classes(inputs)):
        inputs.note(
            f"The labels of {where} are not used: they name {len(order)} classes "
            f"({some(order, 3)}), and the model has {classes}. Label by class number instead."
        )
        return None
    return np.array([order[label] for label in labels])


def _classes(inputs: Inputs) -> int:
    outputs = inputs.model.main.outputs
    return outputs[0].shape[-1] if outputs and outputs[0].shape else 0


def checked_classes(
    labels: Array | Sequence[Array] | None, inputs: Inputs, where: str
) -> Array | Sequence[Array] | None:
    """Turn whole numbers that are not the model's classes into floats, which give no top-1.

    A user's metric still gets them, since they may be counts or identities.
    """
    classes = _classes(inputs)
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "iu" or classes < 2:
        return labels
    low, high = labels.min(), labels.max()
    if low >= 0 and high < classes:
        return labels
    inputs.note(
        f"The labels of {where} give no top-1 accuracy: they run from {low} to {high}, and the "
        f"model's classes from 0 to {classes - 1}." + " Subtract 1." * ((low, high) == (1, classes))
    )
    return labels.astype(np.float64)
