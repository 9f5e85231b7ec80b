"""Packs constants as files hold them. 4-bit values go two to a byte, the low nibble first."""

import numpy as np

from pipeline.graph import Array, DType, Tensor


def raw_bytes(tensor: Tensor) -> Array:
    """Return a constant's bytes as memory holds them, where a 4-bit value takes a whole byte."""
    assert tensor.data is not None
    return np.ascontiguousarray(tensor.data).reshape(-1).view(np.uint8)


def stored_bytes(tensor: Tensor) -> Array:
    return pack_nibbles(raw_bytes(tensor)) if tensor.dtype.bits == 4 else raw_bytes(tensor)


# Temporaries of this many values stay in the cache.
_BLOCK = 2**16


def pack_nibbles(values: Array) -> Array:
    flat = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    if len(flat) % 2:
        flat = np.append(flat, np.uint8(0))
    pairs, packed = flat.view("<u2"), np.empty(len(flat) // 2, np.uint8)
    for at in range(0, len(pairs), _BLOCK):
        nibbles = pairs[at : at + _BLOCK] & 0x0F0F
        packed[at : at + _BLOCK] = nibbles | nibbles >> 4
    return packed


def unpack_nibbles(packed: Array, dtype: DType) -> Array:
    """Unpack both values of each byte. The shift to the right extends a signed type's sign."""
    values = np.empty(2 * len(packed), dtype.numpy)
    np.left_shift(packed.view(dtype.numpy), 4, out=values[0::2])
    values[1::2] = packed.view(dtype.numpy)
    values >>= 4
    return values
