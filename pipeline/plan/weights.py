"""Rounds the weights of a weighted operator, and keeps its sums from overflowing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from pipeline.errors import UserError
from pipeline.graph import FLOAT, Array, DType, Granularity, Grid, Mode, Model, Operator, Tensor
from pipeline.graph.arithmetic import asymmetric, round_onto, round_within, symmetric
from pipeline.graph.blocks import require_scalable, searched_scales, usable_range
from pipeline.graph.mode import Encoding
from pipeline.graph.tensor import FLT_MAX, constant, stored
from pipeline.util.mapped import HELD_BYTES, Store, release
from pipeline.util.workers import each

# The temporaries of a slice of this many values stay in a core's cache.
SLICE = 2**17
Result = TypeVar("Result")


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
    if block := encoding[1].block:
        return _in_blocks(tensor, dtype, block)
    if dtype is DType.float16:
        return replace(
            tensor, dtype=dtype, data=tensor.values.astype("f2"), grid=None, recorded=None
        )
    values, centred = np.moveaxis(tensor.values, axis, 0), dtype.limits[0] < 0
    rest = tuple(range(1, values.ndim))
    extremes = np.hstack(by_slices(lambda s: [values[s].min(rest), values[s].max(rest)], values))
    require_finite(tensor, extremes)
    if (grid := _earlier_grid(tensor, dtype, axis if by_channel else None)) and tensor.recorded:
        low, high = tensor.recorded
    else:
        low, high = extremes if by_channel else (extremes.min(), extremes.max())
        formula = symmetric if centred else asymmetric
        grid, low, high = formula(low, high, dtype, axis * by_channel, relative=relative)
    integers, scale = np.empty(tensor.shape, dtype.numpy), grid.scale

    def round_slice(rows: slice) -> None:
        own = rows if by_channel else slice(None)
        part = round_within(
            values[rows], Grid.of(dtype, scale[own]), low[own], high[own], centred=centred
        )
        np.moveaxis(integers, axis, 0)[rows] = part

    by_slices(round_slice, values)
    return replace(stored(tensor, integers, grid), recorded=(low, high))


def by_slices(work: Callable[[slice], Result], values: Array, size: int = 0) -> list[Result]:
    """Work on slices of whole rows side by side, each of about `size` values."""
    size = size or SLICE
    step = max(size * len(values) // values.size, 1)
    slices, results = [slice(at, at + step) for at in range(0, len(values), step)], []
    for count, result in enumerate(each(work, slices), 1):
        results.append(result)
        if count % max(HELD_BYTES // (size * values.itemsize), 1) == 0:
            release()
    return results


def require_roundable(tensor: Tensor, block: int) -> None:
    """Refuse weights that no scale can hold."""
    values = tensor.values
    extremes = np.array(by_slices(lambda rows: [values[rows].min(), values[rows].max()], values))
    require_finite(tensor, extremes)
    if block:
        require_scalable(tensor.name, float(np.abs(extremes).max()))


def _in_blocks(tensor: Tensor, dtype: DType, block: int) -> Tensor:
    require_roundable(tensor, block)
    values, integers = tensor.values, np.empty(tensor.shape, dtype.numpy)

    def round_slice(rows: slice) -> Array:
        scales = searched_scales(values[rows], dtype, block)[0]
        steps = np.rint(values[rows].reshape(len(scales), -1, block) / scales[..., None])
        integers[rows] = np.clip(steps, *usable_range(dtype)).reshape(len(scales), -1)
        return scales.astype(np.float16)

    scales = np.concatenate(by_slices(round_slice, values))
    return stored(tensor, integers, Grid.in_blocks(dtype, scales, block))


def kept_in(store: Store, weights: Tensor) -> Tensor:
    """Rounded weights with their arrays in a store, which puts them on disk if they are many."""
    data, grid = weights.data, weights.grid
    assert data is not None
    grid = replace(grid, scale=store.keep(grid.scale)) if grid and grid.block else grid
    release()
    return replace(weights, data=store.keep(data), grid=grid)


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
