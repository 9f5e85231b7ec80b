"""Writes the report of one run."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from pipeline.report import charts
from pipeline.report.drawing import ROW, Drawing
from pipeline.report.figures import costs_that_vary, figures_of
from pipeline.report.layers import OperatorRow, Span, worst_spans
from pipeline.report.page import write_page

WORST_LAYERS, WORST_TENSORS = 8, 12
_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


def write_run_report(
    directory: Path,
    record: Mapping[str, Any],
    drawings: Sequence[Drawing] = (),
    spans: Sequence[Span] = (),
    failure: str | None = None,
) -> None:
    """Write the report of a result.json's content. A run that made no model has no drawings."""
    rows = [row for drawing in drawings for row in drawing.rows if row.index >= 0]
    spans = worst_spans(spans, WORST_TENSORS)
    plots = _solver_charts(record.get("solver", {}))
    if measured := [row for row in rows if row.sqnr_db is not None]:
        plots["errors"] = charts.error_by_layer(measured)
    if sensitive := [row for row in rows if row.shares]:
        plots["sensitivity"] = charts.sensitivity_by_layer(sensitive)
    if spans:
        plots["ranges"] = charts.ranges(spans)
    rankings = {
        "layers that add the most noise": _worst(rows, lambda row: row.added),
        "most sensitive layers": _worst(rows, lambda row: row.share),
    }
    by_tone = groupby(rows, lambda row: row.tone)
    typed = directory / ".hydra" / "overrides.yaml"
    write_page(
        directory,
        "run.html",
        plots,
        name=Path(record.get("source", {}).get("path", directory)).name,
        record=record,
        failure=failure,
        figures=figures_of(record),
        layers=rows,
        rankings=rankings,
        counts=Counter((row.tone, row.mode) for row in rows).most_common(),
        stretches=[(tone, next(own).index, 1 + len(list(own))) for tone, own in by_tone],
        drawings=drawings,
        ROW=ROW,
        spans=spans,
        overrides=typed.read_text("utf-8") if typed.is_file() else None,
        config=yaml.dump(record.get("config"), Dumper=_DUMPER, sort_keys=False, allow_unicode=True),
    )


def _worst(
    rows: Sequence[OperatorRow], figure: Callable[[OperatorRow], float]
) -> list[OperatorRow]:
    return sorted(filter(figure, rows), key=figure, reverse=True)[:WORST_LAYERS]


def _solver_charts(solver: Mapping[str, Any]) -> dict[str, charts.Chart]:
    plots, steps = {}, solver.get("steps", [])
    if steps:
        plots["steps"] = charts.solver_steps(steps)
    if candidates := solver.get("front"):
        points = [{**point, "label": f"candidate {n}"} for n, point in enumerate(candidates, 1)]
    else:
        points = [{**point, "label": f"step {n}"} for n, point in enumerate(steps, 1)]
    if points:
        plots["front"] = charts.trade_off(points, costs_that_vary(points)[0])
    return plots
