"""Codes the bit stream of Circle's compression type HUFFMAN, which docs/models.md specifies."""

import io
import struct
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
from bitarray import bitarray
from bitarray.util import canonical_decode, canonical_huffman

from pipeline.formats.flatbuffer.packing import stored_bytes
from pipeline.graph import Array, Model, Tensor

VERSION = 1
# The version, the number of planes, and the size and CRC-32 of the plain bytes.
_HEADER = "<BBQI"
# The longest code's length, and the number of coded bits.
_PLANE = "<BQ"
# No symbol counts as rarer than one in 2**20, which keeps codes within the decoder's 31 bits.
_RAREST = 20
_COUNTED_AT_ONCE = 2**20
# The tensor's flag, its longer table and the buffer's padding can eat a smaller saving.
_LEAST_SAVING = 64


def encode(plain: Array, planes: int = 1) -> bytes:
    """Compress bytes. Those `planes` apart, such as the high bytes of int16s, share a code."""
    parts = [struct.pack(_HEADER, VERSION, planes, len(plain), zlib.crc32(plain.data))]
    for plane in range(planes):
        symbols = plain[plane::planes]
        pieces = np.array_split(symbols, 1 + len(symbols) // _COUNTED_AT_ONCE)
        counts = np.sum([np.bincount(piece, minlength=256) for piece in pieces], axis=0)
        least = len(symbols) >> _RAREST
        weights = {symbol: max(n, least) for symbol, n in enumerate(counts.tolist()) if n}
        code, per_length, order = canonical_huffman(weights)
        bits = bitarray(endian="big")
        bits.encode(code, symbols.tobytes())
        longest = len(per_length) - 1
        parts += (struct.pack(f"{_PLANE}{longest}H", longest, len(bits), *per_length[1:]),)
        parts += bytes(order), bits.tobytes()
    return b"".join(parts)


def decode(stored: Array) -> Array:
    """Return the plain bytes. Raises ValueError for a damaged stream."""
    stream = io.BytesIO(stored.data)

    def take(size: int) -> bytes:
        if size > len(stored) - stream.tell():
            raise ValueError("it ends too soon")
        return stream.read(size)

    def unpack(layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, take(struct.calcsize(layout)))

    version, planes, size, checksum = unpack(_HEADER)
    if version != VERSION:
        raise ValueError(f"its version is {version}, and only {VERSION} is known")
    if not planes or size % planes or size > 8 * len(stored):
        raise ValueError(f"it claims {size} bytes in {planes} planes")
    plain = np.empty(size, np.uint8)
    for plane in range(planes):
        longest, bit_count = unpack(_PLANE)
        per_length = [0, *unpack(f"<{longest}H")]
        order = list(take(sum(per_length)))
        bits = bitarray(endian="big")
        bits.frombytes(take((bit_count + 7) // 8))
        del bits[bit_count:]
        symbols = np.frombuffer(bytes(canonical_decode(bits, per_length, order)), np.uint8)
        if len(symbols) != size // planes:
            raise ValueError(f"a plane holds {len(symbols)} bytes, not {size // planes}")
        plain[plane::planes] = symbols
    if stream.tell() != len(stored) or zlib.crc32(plain.data) != checksum:
        raise ValueError("its length or checksum does not match")
    return plain


def compressible(model: Model) -> dict[Tensor, Array]:
    """Return the stream of each quantized constant that shrinks."""
    streams: dict[int, Array] = {}
    smaller = {}
    for tensor in model.tensors:
        if tensor.is_quantized and tensor.data is not None and tensor.data.size:
            plain = stored_bytes(tensor)
            if id(tensor.data) not in streams:
                stream = encode(plain, tensor.data.itemsize)
                streams[id(tensor.data)] = np.frombuffer(stream, np.uint8)
            if len(streams[id(tensor.data)]) + _LEAST_SAVING <= len(plain):
                smaller[tensor] = streams[id(tensor.data)]
    return smaller


def with_streams(model: Model, streams: dict[Tensor, Array]) -> Model:
    """Return a model that the writer stores with these streams in place of the tensors' data."""
    coded = {t: replace(t, extra={**t.extra, "huffman": stream}) for t, stream in streams.items()}
    return model.rewired(coded)
