"""Ranges to grids, and values to integers.

The order of the operations and the width of each are ONE's, so that the results agree bit for bit.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from pipeline.graph import Array, DType, Grid, Range

_BELOW_HALF = {
    size: np.nextafter(kind(0.5), kind(0)) for size, kind in ((4, np.float32), (8, np.float64))
}


def round_away(values: Array) -> Array:
    """Round half away from zero. Adding the float just below 0.5 is exact where 0.5 is not."""
    rounded: Array = np.trunc(values + np.copysign(_BELOW_HALF[values.itemsize], values))
    return rounded


def _inverse(scale: Array) -> Array:
    return (1 / scale.astype(np.float64)).astype(np.float32)


def _least_scale(least: float, peak: Array, *, relative: bool) -> float:
    """The least scale is ONE's or, if `relative`, shrinks with a tensor of tiny values."""
    largest = float(peak.max())
    return max(least * min(largest, 1.0), 1e-18) if relative and largest else least


def asymmetric(
    low: ArrayLike, high: ArrayLike, dtype: DType, axis: int = 0, *, relative: bool = False
) -> tuple[Grid, Array, Array]:
    """Return a grid of up to 8 bits that holds zero exactly, and its real ends."""
    steps = 2**dtype.bits - 1
    lo = np.minimum(np.array(low, np.float32, ndmin=1), 0).astype(np.float64)
    hi = np.maximum(np.array(high, np.float32, ndmin=1), 0).astype(np.float64)
    step = np.maximum((hi - lo) / steps, _least_scale(1e-5, hi - lo, relative=relative))
    zero = round_away(-lo / step)
    ends = (-zero * step).astype(np.float32), ((steps - zero) * step).astype(np.float32)
    return Grid.of(dtype, step, zero + dtype.limits[0], axis), *ends


def symmetric(
    low: ArrayLike, high: ArrayLike, dtype: DType, axis: int = 0, *, relative: bool = False
) -> tuple[Grid, Array, Array]:
    """Return a grid with zero point 0, and its real ends. The type's lowest value is unused."""
    peak = np.maximum(*(np.abs(np.array(end, np.float32, ndmin=1)) for end in (low, high)))
    steps = dtype.limits[1]
    least = np.float32(_least_scale(1e-8 if dtype.bits == 16 else 1e-5, peak, relative=relative))
    scale = np.maximum((peak.astype(np.float64) / steps).astype(np.float32), least)
    end = (steps * scale.astype(np.float64)).astype(np.float32)
    return Grid.of(dtype, scale, 0, axis), -end, end


def activation_grid(span: Range, dtype: DType, *, relative: bool = False) -> Grid:
    return (asymmetric if dtype.bits == 8 else symmetric)(*span, dtype, relative=relative)[0]


def fixed_grid(fixed: Mapping[int, tuple[float, int]], dtype: DType) -> Grid:
    scale, zero = fixed[dtype.bits]
    return Grid.of(dtype, scale, zero - 128 * (dtype is DType.int8))


def whole_grid(grid: Grid, span: Range) -> Grid:
    """Return the grid with the nearest whole-number scale that still covers `span`."""
    nearest = Grid.of(grid.dtype, np.maximum(round_away(grid.scale), 1), grid.zero_point)
    low, high = nearest.span
    slack = float(nearest.scale[0]) / 2
    covers = low - slack <= span[0] and span[1] <= high + slack
    return nearest if covers else Grid.of(grid.dtype, np.ceil(grid.scale), grid.zero_point)


def round_within(values: Array, grid: Grid, low: Array, high: Array, *, centred: bool) -> Array:
    """Round values to integers on a grid that was made from their own range."""
    rank = values.ndim
    low, high, inverse = (grid.spread(x, rank) for x in (low, high, _inverse(grid.scale)))
    first, last = grid.dtype.limits
    steps = np.asarray(np.maximum(values, low, dtype=np.float32))
    np.minimum(steps, high, out=steps)
    if not centred:
        steps -= low
    steps *= inverse
    steps += np.copysign(_BELOW_HALF[4], steps) if centred else _BELOW_HALF[4]
    # The cast cuts towards zero, which completes the rounding.
    if centred:
        return np.clip(steps, -last, last, out=steps).astype(grid.dtype.numpy)
    integers: Array = np.minimum(steps, last - first, out=steps).astype(np.uint8)
    integers += first % 256
    return integers.view(grid.dtype.numpy)


def round_onto(values: Array, grid: Grid) -> Array:
    """Round values to integers on any grid. Those beyond its ends saturate."""
    inverse, zero = (grid.spread(x, values.ndim) for x in (_inverse(grid.scale), grid.zero_point))
    first, last = grid.dtype.limits
    steps = round_away(np.asarray(values.astype(np.float64) * inverse)) + zero
    lowest = first if grid.dtype.bits == 8 or not first else -last
    return np.asarray(np.clip(steps, lowest, last)).astype(grid.dtype.numpy)


def round_constant(
    values: Array, dtype: DType, axis: int | None, *, centred: bool, relative: bool = False
) -> tuple[Array, Grid, Array, Array]:
    """Round on the values' own range, whole or by `axis`. Return integers, grid and ends."""
    others = None if axis is None else tuple(i for i in range(values.ndim) if i != axis)
    grid, low, high = (symmetric if centred else asymmetric)(
        values.min(others), values.max(others), dtype, axis or 0, relative=relative
    )
    return round_within(values, grid, low, high, centred=centred), grid, low, high


def round_bias(bias: Array, input_grid: Grid, weights: Grid) -> tuple[Array, Grid]:
    dtype = DType.int32 if input_grid.dtype.bits == 8 else DType.int64
    axis = bias.ndim - 1 if len(weights.scale) > 1 else 0
    grid = Grid.of(dtype, input_grid.scale * weights.scale, 0, axis)
    steps = round_away(np.asarray(bias * grid.spread(_inverse(grid.scale), bias.ndim)))
    return np.asarray(steps).astype(dtype.numpy), grid


def exact_channels(values: Array, dtype: DType) -> tuple[Array, Grid]:
    """Store one value for each channel exactly: its size as the scale, its sign as integer."""
    flat = values.reshape(-1)
    zero = (flat < 0) * (dtype is DType.uint8)
    grid = Grid.of(dtype, np.where(flat == 0, 1, np.abs(flat)), zero, max(values.ndim - 1, 0))
    return (np.sign(flat) + zero).astype(dtype.numpy).reshape(values.shape), grid
