"""Error-compensating rounding, as in GPTQ (Frantar et al., 2022), with searched clipping.

The weights of one input are rounded at a time, and those still to come move so as to cancel that
error on the calibration inputs. With the inputs' covariance H = L L', the output error is the
squared norm of (W - Q) L. Its column k holds only the weights from k on, so going from the last
column to the first leaves each a choice of the nearest integer.
"""

from functools import partial

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.graph import Array, Granularity, Grid, Mode
from pipeline.graph.arithmetic import asymmetric, symmetric


def compensated(weights: Array, covariance: Array, mode: Mode, axis: int) -> tuple[Array, Grid]:
    """Round weights [group, output, depth] for inputs with a covariance [group, depth, depth]."""
    groups, outputs, _ = weights.shape
    grids = _grids(weights, mode, axis)
    by_output = partial(np.resize, new_shape=(groups, outputs))
    scale = np.concatenate([by_output(grid.scale) for grid in grids], 1)
    zero = np.concatenate([by_output(grid.zero_point.astype("f4")) for grid in grids], 1)
    first, last = mode.weights.limits
    first += mode.weights.bits > 4 and first < 0  # Only 4 bits need the lowest value.
    # The inputs with the most variance go first, while the most weights are left to move.
    order = np.argsort(np.einsum("gii->i", covariance), kind="stable")
    factor = np.linalg.cholesky(covariance[:, order[:, None], order])  # NumPy factors in float64.
    steps = np.tile(weights.take(order, 2).swapaxes(1, 2), len(grids)) / scale[:, None]
    integers, error = _round(steps, factor, first - zero, last - zero)
    error = (error * np.square(scale)).reshape(groups, len(grids), outputs)
    if mode.granularity is Granularity.layer:
        best = np.full((groups, 1, outputs), error.sum((0, 2)).argmin())
    else:
        best = error.argmin(1, keepdims=True)
    columns = best * outputs + np.arange(outputs)
    scale, zero = (np.take_along_axis(x[:, None], columns, 2) for x in (scale, zero))
    chosen = np.empty(weights.shape, mode.weights.numpy)
    chosen[:, :, order] = (np.take_along_axis(integers, columns, 2) + zero).swapaxes(1, 2)
    count = len(grids[0].scale)
    return chosen, Grid.of(mode.weights, scale.flat[:count], zero.flat[:count], grids[0].axis)


def _grids(weights: Array, mode: Mode, axis: int) -> list[Grid]:
    rows = weights.reshape(-1, weights.shape[2])
    by_channel = mode.granularity is Granularity.channel
    low, high = (rows.min(1), rows.max(1)) if by_channel else (rows.min(), rows.max())
    coarse = mode.weights.bits == 4
    affordable = TUNING.searched_weights // weights.size
    count = int(np.clip(affordable, 4 if coarse else 1, TUNING.max_weight_ranges))
    shares = np.linspace(1, TUNING.int4_clip if coarse else TUNING.int8_clip, count)
    if weights.shape[2] <= TUNING.gptq_block and not coarse:
        # Short rows gain more from a lucky grid than from a finer one.
        shares = np.linspace(1, TUNING.short_row_stretch, count)
    formula = asymmetric if mode.weights.limits[0] == 0 else symmetric
    axis = axis if by_channel else 0
    return [formula(low * s, high * s, mode.weights, axis, relative=True)[0] for s in shares]


def _round(steps: Array, factor: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Round steps [group, depth, column]; also each column's squared error."""
    depth = steps.shape[1]
    pivots = np.einsum("gii->gi", factor)
    pull = np.ascontiguousarray((factor / pivots[:, None]).swapaxes(1, 2))
    integers, moved, wanted = np.empty_like(steps), np.empty_like(steps), steps.copy()
    for stop in range(depth, 0, -TUNING.gptq_block):
        start = max(stop - TUNING.gptq_block, 0)
        wanted[:, start:stop] += pull[:, start:stop, stop:] @ moved[:, stop:]
        for k in range(stop - 1, start - 1, -1):
            column, ints = wanted[:, k], integers[:, k]
            column += (pull[:, k : k + 1, k + 1 : stop] @ moved[:, k + 1 : stop])[:, 0]
            np.minimum(np.maximum(np.rint(column, out=ints), low, out=ints), high, out=ints)
            np.subtract(steps[:, k], ints, out=moved[:, k])
    wanted -= integers
    return integers, (np.square(pivots)[:, None] @ np.square(wanted, out=wanted))[:, 0]
