"""Rounds the weights of a weighted operator, and keeps its sums from overflowing."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pipeline.errors import UserError
from pipeline.graph import FLOAT, Array, DType, Granularity, Grid, Mode, Model, Operator, Tensor
from pipeline.graph.arithmetic import asymmetric, round_onto, round_within, symmetric
from pipeline.graph.mode import Encoding
from pipeline.graph.tensor import FLT_MAX, constant, stored
from pipeline.util.workers import each

# The temporaries of a block of this many values stay in a core's cache.
BLOCK = 2**17


@dataclass(frozen=True)
class RoundedWeights:
    """An operator's rounded weights, and the float bias that goes with them."""

    weights: Tensor
    bias: Array | None

    def placed_in(self, op: Operator) -> Operator:
        """The float operator with these constants in place of its own, for a simulation."""
        bias = None if self.bias is None else constant("", self.bias)
        return op.with_weights(constant("", self.weights.values), bias)


def constant_bias(op: Operator) -> Array | None:
    """An operator's constant bias, with one value for each channel."""
    if op.bias is None or not op.bias.is_constant:
        return None
    values, channels = op.bias.values, op.weights.shape[op.channel_axis]
    return values if values.size == channels else np.full(channels, values.item(), np.float32)


def require_finite(tensor: Tensor, values: Array) -> None:
    if not -FLT_MAX < values.min() <= values.max() < FLT_MAX:
        raise UserError(
            f"The constant {tensor.name!r} spans {values.min():g} to {values.max():g}, which no "
            "scale can hold. Mend the model, or keep its layer float32 in quantize.layer_params."
        )


def round_weights(
    tensor: Tensor, encoding: Encoding, axis: int, *, relative: bool = False
) -> Tensor:
    """Round to the nearest on the weights' own range. `recorded` holds the grid's ends."""
    dtype, by_channel = encoding[0], encoding[1] is Granularity.channel
    if dtype is DType.float16:
        return replace(
            tensor, dtype=dtype, data=tensor.values.astype("f2"), grid=None, recorded=None
        )
    values, centred = np.moveaxis(tensor.values, axis, 0), dtype.limits[0] < 0
    step, others = max(BLOCK * len(values) // values.size, 1), tuple(range(1, values.ndim))
    blocks = [slice(at, at + step) for at in range(0, len(values), step)]
    extremes = np.hstack([*each(lambda b: [values[b].min(others), values[b].max(others)], blocks)])
    require_finite(tensor, extremes)
    if (grid := _earlier_grid(tensor, dtype, axis if by_channel else None)) and tensor.recorded:
        low, high = tensor.recorded
    else:
        low, high = extremes if by_channel else (extremes.min(), extremes.max())
        formula = symmetric if centred else asymmetric
        grid, low, high = formula(low, high, dtype, axis * by_channel, relative=relative)
    integers, scale = np.empty(tensor.shape, dtype.numpy), grid.scale

    def round_block(block: slice) -> None:
        own = block if by_channel else slice(None)
        part = round_within(
            values[block], Grid.of(dtype, scale[own]), low[own], high[own], centred=centred
        )
        np.moveaxis(integers, axis, 0)[block] = part

    list(each(round_block, blocks))
    return replace(stored(tensor, integers, grid), recorded=(low, high))


def _earlier_grid(tensor: Tensor, dtype: DType, axis: int | None) -> Grid | None:
    """The grid that QuantizeDequantizeWeights left, if it was made for these settings."""
    if not (tensor.is_float and tensor.grid and tensor.recorded):
        return None
    grid, (low, high) = tensor.grid, tensor.recorded
    count = 1 if axis is None else tensor.shape[axis]
    if not len(grid.scale) == len(low) == len(high) == count:
        return None
    steps = dtype.limits[1] * (2 if dtype.limits[0] else 1)
    if not np.allclose(high - low, steps * grid.scale, rtol=1e-4, atol=0):
        return None
    grid = replace(grid, dtype=dtype, axis=axis or 0)
    low, high, step = (grid.spread(x, len(tensor.shape)) for x in (low, high, grid.scale))
    return grid if np.all((tensor.values > low - step) & (tensor.values < high + step)) else None


def dequantized(weights: Tensor) -> Tensor:
    """Rounded weights as floats that remember their grid, as QuantizeDequantizeWeights writes."""
    assert weights.data is not None and weights.grid and weights.recorded
    grid, rank = weights.grid, len(weights.shape)
    values = weights.data.astype(np.float32) * grid.spread(grid.scale, rank)
    if not weights.dtype.limits[0]:
        values += grid.spread(weights.recorded[0], rank)
    return replace(weights, dtype=DType.float32, data=values)


def weights_on_grid(model: Model, mode_of: Callable[[Operator], Mode]) -> dict[Operator, Tensor]:
    """The weights of each weighted operator, moved onto the grid of its mode and still float."""
    return {
        op: dequantized(round_weights(op.weights, mode.encoding, op.channel_axis))
        for op in model.operators
        if op.layout and op.weights.is_float and (mode := mode_of(op)) != FLOAT
    }


def with_stored_weights(model: Model, source: Model) -> Model:
    """The float model, with the integer weights back that loading turned into floats."""
    weighted = (op for op in source.operators if op.layout)
    kept = {op.layer: op.weights for op in weighted if op.weights.is_quantized}
    hybrids = (op for op in model.operators if op.layout and op.layer in kept)
    return model.replacing({op: [op.with_weights(kept[op.layer])] for op in hybrids})


def without_overflow(
    rounded: RoundedWeights, axis: int, input_grid: Grid, accumulator_bits: int
) -> Tensor:
    """Return the weights, on a coarser scale in each channel whose sum could overflow."""
    weights, grid = rounded.weights, rounded.weights.grid
    assert grid is not None
    channels = weights.shape[axis]
    room = 0.999 * 2.0 ** (accumulator_bits - 1)
    reach = max(np.abs(input_grid.span)) / float(input_grid.scale[0])
    bias = np.abs(np.ravel(0 if rounded.bias is None else rounded.bias), dtype=np.float64)
    bias /= float(input_grid.scale[0])
    terms = weights.size // channels
    if np.all(bias / grid.scale + reach * terms * 2.0**weights.dtype.bits < room):
        return weights
    real = weights.values
    sums = np.abs(np.moveaxis(real, axis, 0)).reshape(channels, -1).sum(1, dtype=np.float64)
    needed = (bias + reach * sums) / room
    needed = needed if len(grid.scale) > 1 else needed.max(keepdims=True)
    if np.all(needed <= grid.scale):
        return weights
    # Rounding can add up to as much again to the weights' sum.
    scale = np.where(needed > grid.scale, 2 * needed, grid.scale)
    coarser = Grid.of(grid.dtype, scale, grid.zero_point, grid.axis)
    return stored(weights, round_onto(real, coarser), coarser)
