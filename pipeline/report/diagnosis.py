"""Finds the operators at which an output's accuracy collapses, and why where that is simple."""

from dataclasses import dataclass

import numpy as np

from pipeline.analysis.control_flow import feeding
from pipeline.engine.session import Session
from pipeline.formats.task import Part
from pipeline.graph import Array, Graph, Operator, Tensor, Trait
from pipeline.plan.recipe import Recipe
from pipeline.report.comparison import Comparison
from pipeline.util.names import with_short_names

# About what rounding to 8 bits leaves. A fall to this level is no collapse.
HEALTHY_DB = 40.0
MOST_BLAMED = 3
# A channel or a part with this many times the range of a typical one takes 3 bits from it.
DWARFS = 8


@dataclass(frozen=True)
class Collapse:
    """At this operator the SQNR falls, from `before_db` at its input to `after_db`."""

    op: Operator
    tensor: Tensor
    quantized: Tensor
    before_db: float
    after_db: float


def collapses(
    compared: Comparison, recipe: Recipe | None, part: Part, reached_db: float
) -> list[Collapse]:
    """Find the operators before an output's part whose SQNR is furthest below their input's."""
    graph = compared.reference.main
    errors = {error.tensor: error for error in compared.layer_errors}
    if recipe and recipe.ranges.observed:
        # A mask is far from its float values on purpose.
        limits = recipe.clamped(recipe.scheme.default.activations)
        cut = {t for t, span in limits.spans.items() if limits.peaks[t] > 4 * max(map(abs, span))}
        errors = {tensor: error for tensor, error in errors.items() if tensor not in cut}
    relevant = feeding(graph, part.tensor)
    sqnr_db: dict[Tensor, float] = {}
    falls = []
    for op in filter(relevant.__contains__, graph.operators):
        before = min([HEALTHY_DB, *(sqnr_db[t] for t in op.operands if t in sqnr_db)])
        for tensor in op.outputs:
            error = errors.get(tensor)
            sqnr_db[tensor] = error.sqnr_db if error else before
            if error and error.sqnr_db < before:
                falls.append(Collapse(op, tensor, error.quantized, before, error.sqnr_db))
    if part.mask is not None and reached_db < (before := sqnr_db.get(part.tensor, HEALTHY_DB)):
        # The join's own figure is that of its large part.
        join = graph.producer.get(graph.outputs[part.output])
        while join and join.has(Trait.REARRANGES):
            join = graph.producer.get(join.operands[0])
        if join and join.has(Trait.JOINS) and (error := errors.get(join.outputs[0])):
            falls.append(Collapse(join, error.tensor, error.quantized, before, reached_db))
    falls.sort(key=lambda c: c.after_db - c.before_db)
    others = [c for c in falls[1:] if c.after_db < min(c.before_db - 3, reached_db + 10)]
    return [*falls[:1], *others][:MOST_BLAMED]


def explained(compared: Comparison, falls: list[Collapse]) -> list[str]:
    """Write the lines of a message that name each collapse, and its cause where that is simple."""
    samples, graph = compared.samples, compared.reference.main
    if not falls or samples is None:
        return []
    near = (t for c in falls for t in (c.tensor, *c.op.operands, *_joined(graph, c)))
    tensors = tuple(dict.fromkeys(t for t in near if t.is_float and not t.is_constant))
    session = Session.simulating(compared.reference, Graph(graph.inputs, tensors, graph.operators))
    values = dict(zip(tensors, session.run(samples[0]), strict=True))
    lines = ["The tensors to blame:"]
    for c in falls:
        made = compared.result.main.producer[c.quantized]
        cause = _dwarfed(_joined(graph, c), values) or _cause(c, values, made)
        line = (
            f"{c.tensor.name!r} ({c.op.label}) falls from {c.before_db:.0f} to {c.after_db:.0f} dB"
        )
        lines.append(with_short_names(f"  {line}: {cause}" if cause else f"  {line}"))
    return lines


def _joined(graph: Graph, collapse: Collapse) -> list[Tensor]:
    """List the parts of the join that an operator is, or takes its scale from."""
    candidates = collapse.op, graph.sole_consumer(collapse.tensor)
    return next((op.operands for op in candidates if op and op.has(Trait.JOINS)), [])


def _dwarfed(parts: list[Tensor], values: dict[Tensor, Array]) -> str | None:
    peaks = sorted((float(np.abs(values[t]).max(initial=0)), t.name) for t in parts if t in values)
    if not peaks or peaks[-1][0] <= DWARFS * peaks[0][0]:
        return None
    (least, small), (most, large) = peaks[0], peaks[-1]
    return f"{large!r} reaches {most:.3g} and {small!r} only {least:.3g}, but they are joined"


def _cause(collapse: Collapse, values: dict[Tensor, Array], made: Operator) -> str | None:
    op, tensor = collapse.op, collapse.tensor
    operands = [t for t in op.operands if t in values]
    grid = collapse.quantized.grid
    if grid and op.code == "SOFTMAX" and np.median(values[tensor]) < grid.scale[0]:
        return f"most of its values are below its fixed step of {grid.scale[0]:.3g}"
    for candidate in (*operands, tensor):
        if uneven := _uneven(values[candidate]):
            return uneven if candidate is tensor else f"in its input {candidate.name!r}, {uneven}"
    weights = made.weights if made.layout else None
    if weights and weights.dtype.bits == 4:
        return "its weights have 4 bits"
    if weights and weights.grid and len(weights.grid.scale) < tensor.shape[-1]:
        return "its weights have one scale for all channels"
    return None


def _uneven(values: Array) -> str | None:
    sizes = np.abs(values[np.isfinite(values)])
    if not sizes.any():
        return None
    if values.ndim > 1 and sizes.size == values.size > values.shape[-1]:
        peaks = sizes.reshape(-1, values.shape[-1]).max(0)
        typical = np.quantile(peaks[peaks > 0], 0.5, method="lower")
        if peaks.max() > DWARFS * typical:
            return (
                f"channel {peaks.argmax()} reaches {peaks.max():.3g}, a typical one {typical:.3g}"
            )
    typical = np.median(sizes[sizes > 0])
    if sizes.max() > DWARFS**2 * typical:
        return f"the largest value is {sizes.max():.3g}, a typical one {typical:.3g}"
    return None
