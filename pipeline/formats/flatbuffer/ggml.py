"""GGML's Q4_0 and Q8_0, in which Circle files hold weights in blocks.

Each block of 32 weights is a float16 scale and then the integers. Q4_0 stores each plus 8: the
block's first 16 in the low halves of its bytes, and the others in the high halves.
"""

import numpy as np

from pipeline.graph import Array, DType

BLOCK = 32
TYPES = {"GGML_Q4_0": DType.int4, "GGML_Q8_0": DType.int8}


def block_bytes(dtype: DType) -> int:
    return 2 + BLOCK * dtype.bits // 8


def encode(integers: Array, scales: Array, dtype: DType) -> Array:
    values: Array = integers.reshape(-1, BLOCK).view(np.uint8)
    if dtype is DType.int4:
        values = (values[:, :16] + 8) | (values[:, 16:] + 8) << 4
    return np.hstack([scales.astype("<f2").reshape(-1, 1).view(np.uint8), values]).reshape(-1)


def decode(stored: Array, dtype: DType) -> tuple[Array, Array]:
    """Return the integers and the scales, both flat."""
    blocks = stored.reshape(-1, block_bytes(dtype))
    values = blocks[:, 2:]
    if dtype is DType.int4:
        values = np.hstack([values & 15, values >> 4]) - 8
    return values.view(np.int8).reshape(-1), blocks[:, :2].view("<f2").reshape(-1)
