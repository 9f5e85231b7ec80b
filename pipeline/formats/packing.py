"""4-bit values: two to a byte, the first in the low nibble."""

import numpy as np

from pipeline.graph import Array, DType


def pack_nibbles(values: Array) -> Array:
    flat = values.reshape(-1).view(np.uint8)
    packed: Array = flat[0::2] & 0x0F
    packed[: len(flat) // 2] |= flat[1::2] << 4
    return packed


def unpack_nibbles(packed: Array, dtype: DType) -> Array:
    """Both values of each byte. The shift to the right extends a signed type's sign."""
    values = np.empty(2 * len(packed), dtype.numpy)
    values[0::2] = (packed << 4).view(dtype.numpy) >> 4
    values[1::2] = packed.view(dtype.numpy) >> 4
    return values
