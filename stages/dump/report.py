"""Writes report.html."""

from pipeline.engine.layer_errors import matching_layers
from pipeline.graph import Operator, Tensor
from pipeline.report.drawing import draw
from pipeline.report.layers import OperatorRow, Span, operator_rows, spans_of
from pipeline.report.run_page import write_run_report
from stages.dump.written import Written


def write(written: Written, failure: str | None = None) -> None:
    """Write the report. `failure` is the reason why the run refuses this model, if it does."""
    run, result = written.run, written.result
    errors = written.comparison.layer_errors if written.config.layer_errors else []
    sqnr_db = {error.quantized: error.sqnr_db for error in errors}
    rows = operator_rows(result, sqnr_db, written.solution.sensitivity)
    drawings = [draw(graph, rows) for graph in result.graphs]
    record = {**run.record, "notes": run.notes}
    write_run_report(run.directory, record, drawings, _spans(written, rows), failure)


def _spans(written: Written, rows: dict[Operator, OperatorRow]) -> list[Span]:
    recipe, graph = written.solution.recipe, written.result.main
    if recipe is None:
        return []
    pairs: list[tuple[Tensor, Tensor, Operator]] = [
        (real, tensor, graph.producer[tensor])
        for real, tensor in matching_layers(recipe.model, written.result)
    ]
    for real, tensor in zip(recipe.model.main.inputs, graph.inputs, strict=True):
        for op in graph.consumers[tensor][:1]:
            pairs.append((real, op.outputs[0] if op.code == "QUANTIZE" else tensor, op))
    observed = recipe.ranges.observed
    return spans_of((t, observed[real], rows[op]) for real, t, op in pairs if real in observed)
