"""Takes over the grids of a model that was trained for quantization.

CONV -> FAKE_QUANT -> CONV     =>     CONV -> CONV, in 8 bits on the FAKE_QUANT's grid
"""

from dataclasses import replace

import numpy as np

from pipeline.graph import Array, DType, Granularity, Grid, Mode, Operator, Range, Tensor
from pipeline.graph.tensor import stored
from pipeline.plan.recipe import Recipe, Rounding
from pipeline.plan.weights import RoundedWeights, constant_bias
from pipeline.rewrite.fake_quant import trained_span


def with_trained_grids(recipe: Recipe) -> Recipe:
    """The layers around each grid keep 8 bits, because training relied on its clipping."""
    default, model = recipe.scheme.default, recipe.model
    if recipe.scheme.one_compatible or default.activations.bits != 8:
        return recipe
    spans: dict[Tensor, Range] = {}
    merged: dict[Tensor, Tensor] = {}
    gone: dict[Operator, list[Operator]] = {}
    for graph in model.graphs:
        for op in graph.operators:
            if (span := trained_span(op)) and graph.sole_consumer(x := op.operands[0]):
                y = op.outputs[0]
                kept, dropped = (y, x) if x in graph.producer else (x, y)
                if x not in spans and x not in merged and dropped not in graph.outputs:
                    spans[kept], merged[dropped], gone[op] = span, kept, []
    if not spans:
        return recipe
    model = model.replacing(gone).rewired(merged)
    beside = [op for op in model.operators if spans.keys() & {*op.operands, *op.outputs}]
    weights = {
        (op, default.encoding): RoundedWeights(tensor, constant_bias(op))
        for op in beside
        if op.layout and op.has_weights and (tensor := _on_its_grid(op, default))
    }
    return replace(
        recipe,
        model=model,
        ranges=replace(recipe.ranges, observed={**recipe.ranges.observed, **spans}),
        rounding=Rounding(weights=weights),
        widened={op.layer: default for op in beside},
        trained=True,
    )


def _on_its_grid(op: Operator, mode: Mode) -> Tensor | None:
    """An operator's weights as integers, if they lie on a grid that the mode can store."""
    axis, dtype = op.channel_axis, mode.weights
    rows = np.moveaxis(op.weights.values, axis, 0).reshape(op.weights.shape[axis], -1)
    by_channel = mode.granularity is Granularity.channel
    whole = _step(rows)
    steps = np.array([whole or _step(row) * by_channel for row in rows])
    if dtype.bits != 8 or not steps.all():
        return None
    integers = np.rint(rows / steps[:, None])
    lowest = np.minimum(integers.min(1) if by_channel else np.full(len(rows), integers.min()), 0)
    zero = -lowest * (dtype is DType.uint8)
    # LiteRT's weights leave out -128, which costs the few that have it one step.
    least, most = max(dtype.limits[0], -127), dtype.limits[1]
    if (integers + zero[:, None]).min() < least - 1 or (integers + zero[:, None]).max() > most:
        return None
    count = len(rows) if by_channel else 1
    grid = Grid.of(dtype, steps[:count], zero[:count], axis * by_channel)
    values = np.clip(integers + zero[:, None], least, most).astype(dtype.numpy)
    shape = np.moveaxis(op.weights.values, axis, 0).shape
    return stored(
        op.weights, np.ascontiguousarray(np.moveaxis(values.reshape(shape), 0, axis)), grid
    )


def _step(values: Array) -> float:
    """The step of the grid through zero on which all the values lie, or 0 if there is none."""
    levels = np.unique(np.append(values, 0).astype(np.float64))
    if not 1 < len(levels) <= 257:
        return 0.0
    counts = np.rint(levels / np.diff(levels).min())
    step = float(counts @ levels / (counts @ counts))
    return step if np.allclose(levels, counts * step, 0, 0.01 * step) else 0.0
