"""Writes the operator listing of ONE's circle-operator."""

import csv
import io

from pipeline.graph.model import Model


def list_operators(
    model: Model, *, codes: bool = True, names: bool = True, all_graphs: bool = False
) -> str:
    """Write one line for each operator, in file order. A field that holds a comma is quoted."""
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for index, graph in enumerate(model.graphs if all_graphs else model.graphs[:1]):
        for op in graph.operators:
            text.write(f"{index}$" if all_graphs else "")
            rows.writerow([op.label] * codes + [op.name or "(noname)"] * names)
    return text.getvalue()
