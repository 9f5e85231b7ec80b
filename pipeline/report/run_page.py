"""The report of one run."""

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
    """`record` is the content of result.json. A run that made no model has nothing to draw."""
    layers = [layer for drawing in drawings for layer in drawing.rows if layer.index >= 0]
    spans = worst_spans(spans, WORST_TENSORS)
    found = _solver_charts(record.get("solver", {}))
    if measured := [layer for layer in layers if layer.sqnr_db is not None]:
        found["errors"] = charts.error_by_layer(measured)
    if sensitive := [layer for layer in layers if layer.shares]:
        found["sensitivity"] = charts.sensitivity_by_layer(sensitive)
    if spans:
        found["ranges"] = charts.ranges(spans)
    rankings = {
        "layers that add the most noise": _worst(layers, lambda layer: layer.added),
        "most sensitive layers": _worst(layers, lambda layer: layer.share),
    }
    by_tone = groupby(layers, lambda layer: layer.tone)
    typed = directory / ".hydra" / "overrides.yaml"
    write_page(
        directory,
        "run.html",
        found,
        name=Path(record.get("source", {}).get("path", directory)).name,
        record=record,
        failure=failure,
        figures=figures_of(record),
        layers=layers,
        rankings=rankings,
        counts=Counter((layer.tone, layer.mode) for layer in layers).most_common(),
        stretches=[(tone, next(own).index, 1 + len(list(own))) for tone, own in by_tone],
        drawings=drawings,
        ROW=ROW,
        spans=spans,
        overrides=typed.read_text("utf-8") if typed.is_file() else None,
        config=yaml.dump(record.get("config"), Dumper=_DUMPER, sort_keys=False, allow_unicode=True),
    )


def _worst(
    layers: Sequence[OperatorRow], figure: Callable[[OperatorRow], float]
) -> list[OperatorRow]:
    return sorted(filter(figure, layers), key=figure, reverse=True)[:WORST_LAYERS]


def _solver_charts(solver: Mapping[str, Any]) -> dict[str, charts.Chart]:
    found, steps = {}, solver.get("steps", [])
    if steps:
        found["steps"] = charts.solver_steps(steps)
    if candidates := solver.get("front"):
        points = [{**point, "label": f"candidate {n}"} for n, point in enumerate(candidates, 1)]
    else:
        points = [{**point, "label": f"step {n}"} for n, point in enumerate(steps, 1)]
    if points:
        found["front"] = charts.trade_off(points, costs_that_vary(points)[0])
    return found
