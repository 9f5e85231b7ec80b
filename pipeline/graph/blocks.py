"""Weights in blocks: each run of 32 or more weights along a row has a scale of its own."""

import numpy as np

from pipeline.errors import UserError
from pipeline.graph.tensor import Array, DType

# Files hold the scales as float16.
_LEAST_SCALE, _MOST_SCALE = 2.0**-24, 65280.0
# The shares of a block's full range that its 4-bit scale is chosen from.
_SHARES = (1.0, 1.07, 0.96, 0.92, 0.87, 0.81, 0.73, 0.62, 0.5)


def usable_range(dtype: DType) -> tuple[int, int]:
    """The integers that weights take. Only 4 bits need the lowest signed one."""
    first, last = dtype.limits
    return first + (dtype.bits > 4 and first < 0), last


def searched_scales(
    rows: Array, dtype: DType, block: int, importance: Array | None = None
) -> tuple[Array, Array]:
    """Give each block of a matrix the scale with the least squared error; also that error.

    `importance` weighs the error of each column. Both results are [row, block].
    """
    first, last = usable_range(dtype)
    # With the blocks side by side, each step below runs along long stretches of memory.
    values = np.ascontiguousarray(rows.reshape(len(rows), -1, block).transpose(1, 2, 0))
    weigh = np.ones(rows.shape[1]) if importance is None else importance
    weigh = weigh.astype(np.float32).reshape(-1, 1, block)
    full = np.maximum(values.max(1) / last, values.min(1) / first)
    best, least, steps = full, np.full(full.shape, np.inf, np.float32), np.empty_like(values)
    for share in _SHARES if dtype.bits == 4 else (1.004,):
        scale = _storable(full * np.float32(share))
        np.divide(values, scale[:, None], out=steps)
        steps -= np.clip(np.rint(steps), first, last)
        error = (weigh @ np.square(steps, out=steps))[:, 0] * np.square(scale)
        best, least = np.where(error < least, scale, best), np.minimum(error, least)
    return best.T, least.T


def _storable(scale: Array) -> Array:
    """Round to what both float16 and bfloat16 hold, as XNNPACK computes with the latter."""
    bits = np.clip(scale, _LEAST_SCALE, _MOST_SCALE).view(np.uint32) + 0x8000 & 0xFFFF0000
    rounded: Array = bits.view(np.float32).astype(np.float16).astype(np.float32)
    return rounded


def require_scalable(name: str, peak: float) -> None:
    """Refuse weights whose largest magnitude is beyond what float16 scales reach."""
    if peak and not 2**8 * _LEAST_SCALE < peak < 7 * _MOST_SCALE:
        raise UserError(
            f"The weights {name!r} reach {peak:g}, which the float16 scales of blocks cannot hold. "
            "Give their layer another mode in quantize.layer_params."
        )
