"""Error-compensating rounding, as in GPTQ (Frantar et al., 2022), with searched scales.

The weights of one input are rounded at a time, and those still to come move so as to cancel that
error on the calibration inputs. With the inputs' covariance H = L L', the output error is the
squared norm of (W - Q) L. Its column k holds only the weights from k on, so going from the last
column to the first leaves each a choice of the nearest integer.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.graph import Array, Granularity, Grid, Mode
from pipeline.graph.arithmetic import asymmetric, symmetric
from pipeline.graph.blocks import searched_scales, usable_range


def spans_of(depth: int, most: int | None = None) -> list[slice]:
    """Divide a layer's inputs into spans whose covariances fit in memory. Most layers have one."""
    count = -(-depth // (most or TUNING.max_depth))
    return [slice(at * depth // count, (at + 1) * depth // count) for at in range(count)]


def products(rows: Array, most: int | None = None) -> list[Array]:
    """Sum the outer products of rows [group, row, depth], within each span."""
    return [rows[..., span].mT @ rows[..., span] for span in spans_of(rows.shape[-1], most)]


def damped(covariance: Array, share: float) -> Array:
    """Shrink a covariance towards its diagonal, by more for a larger `share`."""
    shrunk = covariance.copy()
    diagonal = np.einsum("gii->gi", shrunk)
    usual = diagonal.mean(1, keepdims=True)
    # Some damping remains with any number of rows, and for inputs that never varied.
    added = (share + TUNING.min_damping) * (diagonal + TUNING.damping_blend * usual)
    diagonal += added + TUNING.idle_damping * usual + 1e-20
    return shrunk


class Compensator:
    """Rounds any weights for inputs with a covariance [group, depth, depth] in each span."""

    def __init__(self, covariances: Sequence[Array]) -> None:
        *starts, depth = accumulate((x.shape[1] for x in covariances), initial=0)
        self.importance = np.empty((len(covariances[0]), depth), np.float32)
        """[group, depth]: the variance of each input that the later ones cannot stand in for."""
        self._spans: list[tuple[Array, Array]] = []
        for start, covariance in zip(starts, covariances, strict=True):
            # The inputs with the most variance go first, while the most weights are left to move.
            order = np.argsort(np.einsum("gii->i", covariance), kind="stable")
            # NumPy factors in float64.
            factor = np.linalg.cholesky(covariance.take(order, 1).take(order, 2))
            pivots = np.einsum("gii->gi", factor)
            pull = np.ascontiguousarray((factor / pivots[:, None]).swapaxes(1, 2))
            self.importance[:, order + start] = np.square(pivots)
            self._spans.append((order + start, pull))

    def round(
        self, weights: Array, mode: Mode, axis: int = 0, headroom: float = 1.0
    ) -> tuple[Array, Grid]:
        """Round weights [group, output, depth]. `axis` is that of the grid."""
        if mode.block:
            return self._in_blocks(weights, mode)
        groups, outputs, _ = weights.shape
        grids = _grids(weights, mode, axis, headroom)
        by_output = partial(np.resize, new_shape=(groups, outputs))
        scale = np.concatenate([by_output(grid.scale) for grid in grids], 1)
        zero = np.concatenate([by_output(grid.zero_point.astype("f4")) for grid in grids], 1)
        first, last = usable_range(mode.weights)
        steps = np.tile(weights.swapaxes(1, 2), len(grids)) / scale[:, None]
        integers, error = self._rounded(steps, first - zero, last - zero)

        error = (error * np.square(scale)).reshape(groups, len(grids), outputs)
        if mode.granularity is Granularity.layer:
            best = np.full((groups, 1, outputs), error.sum((0, 2)).argmin())
        else:
            best = error.argmin(1, keepdims=True)
        columns = best * outputs + np.arange(outputs)
        scale, zero = (np.take_along_axis(x[:, None], columns, 2) for x in (scale, zero))
        integers = np.take_along_axis(integers, columns, 2) if len(grids) > 1 else integers
        chosen = (integers + zero).swapaxes(1, 2).astype(mode.weights.numpy, order="C")
        count = len(grids[0].scale)
        return chosen, Grid.of(mode.weights, scale.flat[:count], zero.flat[:count], grids[0].axis)

    def _in_blocks(self, weights: Array, mode: Mode) -> tuple[Array, Grid]:
        dtype, block = mode.weights, mode.block
        scales = searched_scales(weights[0], dtype, block, self.importance[0])[0]
        sizes = np.repeat(scales.T, block, 0)[None]
        integers, _ = self._rounded(weights.swapaxes(1, 2), *usable_range(dtype), sizes)
        chosen = integers.swapaxes(1, 2).astype(dtype.numpy, order="C")
        return chosen, Grid.in_blocks(dtype, scales, block)

    def _rounded(
        self, values: Array, low: Array | int, high: Array | int, sizes: Array | None = None
    ) -> tuple[Array, Array]:
        """Round values [group, depth, column]; also give each column's squared error."""
        integers, error = np.empty(values.shape, np.float32), np.float32(0)
        for order, pull in self._spans:
            own = None if sizes is None else sizes.take(order, 1)
            integers[:, order], missed = _round(values.take(order, 1), pull, low, high, own)
            error += (self.importance[:, None, order] @ np.square(missed, out=missed))[:, 0]
        return integers, np.asarray(error)


def _grids(weights: Array, mode: Mode, axis: int, headroom: float) -> list[Grid]:
    rows = weights.reshape(-1, weights.shape[2])
    by_channel = mode.granularity is Granularity.channel
    low, high = (rows.min(1), rows.max(1)) if by_channel else (rows.min(), rows.max())
    coarse = mode.weights.bits == 4
    affordable = TUNING.searched_weights // weights.size
    count = int(np.clip(affordable, 4 if coarse else 1, TUNING.max_weight_ranges))
    shares = headroom * np.linspace(1, TUNING.int4_clip if coarse else TUNING.int8_clip, count)
    if weights.shape[2] <= TUNING.gptq_block and not coarse:
        # Short rows gain more from a lucky grid than from a finer one.
        shares = np.linspace(1, TUNING.short_row_stretch, count)
    formula = asymmetric if mode.weights.limits[0] == 0 else symmetric
    axis = axis if by_channel else 0
    return [formula(low * s, high * s, mode.weights, axis, relative=True)[0] for s in shares]


def _round(
    values: Array, pull: Array, low: Array | int, high: Array | int, sizes: Array | None
) -> tuple[Array, Array]:
    """Round values to multiples of `sizes`, or of 1. Also give what each choice missed by."""
    integers, moved, wanted = np.empty_like(values), np.empty_like(values), values.copy()
    for stop in range(values.shape[1], 0, -TUNING.gptq_block):
        start = max(stop - TUNING.gptq_block, 0)
        wanted[:, start:stop] += pull[:, start:stop, stop:] @ moved[:, stop:]
        for k in range(stop - 1, start - 1, -1):
            column, ints = wanted[:, k], integers[:, k]
            column += (pull[:, k : k + 1, k + 1 : stop] @ moved[:, k + 1 : stop])[:, 0]
            np.rint(column if sizes is None else column / sizes[:, k], out=ints)
            np.minimum(np.maximum(ints, low, out=ints), high, out=ints)
            np.subtract(
                values[:, k], ints if sizes is None else ints * sizes[:, k], out=moved[:, k]
            )
    wanted -= integers if sizes is None else integers * sizes
    return integers, wanted
