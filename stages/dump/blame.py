"""Finds the layers at which an output's accuracy collapses, and why where that is simple."""

from dataclasses import dataclass

import numpy as np

from pipeline.engine.session import Session
from pipeline.graph import Array, DType, Graph, Operator, Tensor
from pipeline.plan.control import feeding
from pipeline.targets.rule import LAYERS
from stages.dump.written import Written

# About what rounding to 8 bits leaves. A fall to this level is no collapse.
HEALTHY_DB = 40.0
MOST_BLAMED = 3
# A channel or a part with this many times the range of a typical one takes 3 bits from it.
DWARFS = 8


@dataclass(frozen=True)
class Collapse:
    op: Operator
    tensor: Tensor
    quantized: Tensor
    before_db: float
    after_db: float


def collapses(written: Written, output: int) -> list[Collapse]:
    """The layers before an output whose result is furthest below their worst input."""
    graph, recipe = written.reference.main, written.solution.recipe
    errors = {error.tensor: error for error in written.layer_errors}
    if recipe:
        # A mask is far from its float values on purpose.
        limits = recipe.limits(recipe.scheme.default.dtype)
        cut = {t for t, span in limits.spans.items() if limits.peaks[t] > 4 * max(map(abs, span))}
        errors = {tensor: error for tensor, error in errors.items() if tensor not in cut}
    relevant = feeding(graph, graph.outputs[output])
    levels: dict[Tensor, float] = {}
    found = []
    for op in filter(relevant.__contains__, graph.operators):
        before = min([HEALTHY_DB, *(levels[t] for t in op.sources if t in levels)])
        for tensor in op.outputs:
            error = errors.get(tensor)
            levels[tensor] = error.sqnr_db if error else before
            if error and error.sqnr_db < before:
                found.append(Collapse(op, tensor, error.quantized, before, error.sqnr_db))
    found.sort(key=lambda c: c.after_db - c.before_db)
    return found[:1] + [c for c in found[1:MOST_BLAMED] if c.before_db - c.after_db >= 3]


def explained(written: Written, found: list[Collapse]) -> list[str]:
    """One line for each collapse."""
    samples, graph = written.data.scoring, written.reference.main
    if not found or samples is None:
        return []
    near = (t for c in found for t in (c.tensor, *c.op.sources))
    tensors = tuple(dict.fromkeys(t for t in near if t.is_float and not t.is_constant))
    session = Session.simulating(written.reference, Graph(graph.inputs, tensors, graph.operators))
    values = dict(zip(tensors, session.run(samples[0]), strict=True))
    lines = []
    for c in found:
        cause = _cause(c, values, written.result.main.producer[c.quantized])
        line = (
            f"{c.tensor.name!r} ({c.op.label}) falls from {c.before_db:.0f} to {c.after_db:.0f} dB"
        )
        lines.append(f"{line}: {cause}" if cause else line)
    return lines


def _cause(collapse: Collapse, values: dict[Tensor, Array], made: Operator) -> str | None:
    op, tensor = collapse.op, collapse.tensor
    sources = [t for t in op.sources if t in values and values[t].size]
    if op.code in ("CONCATENATION", "PACK") and sources:
        peaks = {t: float(np.abs(values[t]).max()) for t in sources}
        large, small = max(peaks, key=peaks.__getitem__), min(peaks, key=peaks.__getitem__)
        if peaks[large] > DWARFS * peaks[small]:
            return (
                f"its part {large.name!r} reaches {peaks[large]:.3g} "
                f"and {small.name!r} only {peaks[small]:.3g}"
            )
    grid = collapse.quantized.grid
    if grid and op.code == "SOFTMAX" and np.median(values[tensor]) < grid.scale[0]:
        return f"most of its values are below its fixed step of {grid.scale[0]:.3g}"
    for candidate in (*sources, tensor):
        if uneven := _uneven(values[candidate]):
            return f"in {candidate.name!r}, {uneven}"
    weights = made.input(LAYERS[made.code].weights) if made.code in LAYERS else None
    if weights and weights.dtype is DType.int4:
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
