"""Reads tensors, and checks each against its buffer and its quantization parameters."""

import math
from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.formats.flatbuffer import ggml, limits
from pipeline.formats.flatbuffer.integrity import corrupt, pick
from pipeline.formats.flatbuffer.packing import unpack_nibbles
from pipeline.formats.flatbuffer.schema import HUFFMAN, Schema
from pipeline.graph import Array, DType, Grid, Tensor
from pipeline.graph.validation import MAX_RANK
from pipeline.util.mapped import Store, release

_EXTRAS = ("isVariable", "sparsity", "hasRank", "variantTensors")
# The types of a fixed width among those that only pass through.
_OTHER_BITS = {"BFLOAT16": 16, "COMPLEX128": 128, "INT2": 2, "FLOAT8_E4M3FN": 8, "FLOAT8_E5M2": 8}


def decoded(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def listed(values: Array | None) -> list[Any]:
    return [] if values is None else list(values.tolist())


class TensorReader:
    """Reads a model's tensors. Those that read one buffer in one way get one array."""

    def __init__(self, schema: Schema, buffers: list[Array]) -> None:
        self.schema, self.buffers = schema, buffers
        self.constants: dict[tuple[object, ...], Array] = {}
        self.grids: dict[tuple[object, ...], Grid] = {}
        self.store = Store()

    def table(self, raws: list[Any], computed: Container[int]) -> list[Tensor]:
        """Read a graph's tensors. Those in blocks name another one, which holds their scales."""
        tensors = [self.read(raw, computed=index in computed) for index, raw in enumerate(raws)]
        return [
            self.with_blocks(tensor, raw.quantization, tensors)
            if raw.quantization and raw.quantization.detailsType
            else tensor
            for raw, tensor in zip(raws, tensors, strict=True)
        ]

    def with_blocks(self, tensor: Tensor, params: Any, tensors: list[Tensor]) -> Tensor:
        details, block = params.details, getattr(params.details, "blockSize", 0)
        scales = pick(tensors, details.scales, "tensor") if block else tensor
        if (
            not (block and tensor.is_constant and tensor.dtype is DType.int4)
            or scales.dtype is not DType.float16
            or details.zeroPoints >= 0
            or getattr(details, "blockShape", None) is not None
        ):
            raise UserError(
                f"tensor {tensor.name!r} is quantized in a way that is not supported. Blocks must "
                "be of constant int4 weights, with float16 scales, and without zero points or a "
                "block_shape. Give the float model."
            )
        if scales.data is None or scales.size * block != tensor.size:
            raise corrupt(f"{tensor} has {scales.size} scales for blocks of {block}")
        key = id(scales.data), block
        if key not in self.grids:
            self.grids[key] = _block_grid(tensor, scales.data, block)
        return replace(tensor, grid=self.grids[key])

    def from_ggml(self, raw: Any, tensor: Tensor) -> Tensor:
        stored, dtype = pick(self.buffers, raw.buffer, "buffer"), tensor.dtype
        if len(stored) * ggml.BLOCK != tensor.size * ggml.block_bytes(dtype):
            raise corrupt(f"{tensor} is in GGML blocks, but its buffer has {len(stored)} bytes")
        key = raw.buffer, raw.type, tensor.shape
        if key not in self.constants:
            integers, scales = map(self.store.keep, ggml.decode(stored, dtype))
            self.grids[key] = _block_grid(tensor, scales, ggml.BLOCK)
            self.constants[key] = integers.reshape(tensor.shape)
            release()
        return replace(tensor, data=self.constants[key], grid=self.grids[key])

    def read(self, raw: Any, *, computed: bool) -> Tensor:
        """Read a tensor. A `computed` one is a graph's input or an output, and so no constant."""
        name = decoded(raw.name)
        if raw.type not in self.schema.type_names:
            raise corrupt(f"tensor {name!r} has the type {raw.type}, which is not in the schema")
        if getattr(raw, "externalBuffer", 0):
            raise UserError(f"tensor {name!r} lies in another file. Export the model as one file.")
        shape, signature = _shapes(raw, name)
        if (packed := ggml.TYPES.get(self.schema.type_names[raw.type])) and not computed:
            return self.from_ggml(raw, Tensor(name, packed, shape))
        dtype = self.schema.dtypes.get(raw.type, DType.other)
        extra = {key: value for key in _EXTRAS if (value := getattr(raw, key))}
        if dtype is DType.other:
            extra["type"] = self.schema.type_names[raw.type]
        data = self.data(raw, name, dtype, shape)
        if computed:
            data = None
            extra.pop("sparsity", None)
        grid = recorded = None
        if params := raw.quantization:
            if params.scale is not None and len(params.scale) and not params.detailsType:
                grid = _grid(params, Tensor(name, dtype, shape, data))
            if all(end is not None and len(end) for end in (params.min, params.max)):
                recorded = params.min, params.max
        return Tensor(name, dtype, shape, data, grid, recorded, signature, extra)

    def data(self, raw: Any, name: str, dtype: DType, shape: tuple[int, ...]) -> Array | None:
        stored = pick(self.buffers, raw.buffer, "buffer") if raw.buffer else np.empty(0, np.uint8)
        sparse, compression = raw.sparsity is not None, getattr(raw, "compressionType", 0)
        if not len(stored) and 0 not in shape and not sparse:
            return None
        key = raw.buffer, raw.type, shape, sparse, compression
        if key not in self.constants:
            if compression:
                stored = _decompressed(stored, compression, name)
            kind = self.schema.type_names[raw.type]
            bits = _OTHER_BITS.get(kind, 0) if dtype is DType.other else dtype.bits
            count = len(stored) * 8 // (bits or 8) if sparse else math.prod(shape)
            if bits and (needed := (count * bits + 7) // 8) != len(stored):
                raise corrupt(
                    f"tensor {name!r} is {kind.lower()} {list(shape)}, "
                    f"which takes {needed} bytes, but its buffer has {len(stored)}"
                )
            if kind == "STRING" and count and not _holds_strings(stored, count):
                raise corrupt(f"the buffer of tensor {name!r} does not hold {count} strings")
            if bits == 4:
                values = self.store.keep(unpack_nibbles(stored, dtype)[:count])
                release()
            else:
                values = stored.view(dtype.numpy)
            flat = sparse or dtype is DType.other
            self.constants[key] = values if flat else values.reshape(shape)
        return self.constants[key]


def _shapes(raw: Any, name: str) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    for sizes in (raw.shape, raw.shapeSignature):
        if sizes is not None and len(sizes) > MAX_RANK:
            limits.check_limit(f"the rank of tensor {name!r}", len(sizes), MAX_RANK)
    shape, signature = listed(raw.shape), listed(raw.shapeSignature)
    if shape and min(shape) < 0:
        raise corrupt(f"tensor {name!r} has the shape {shape}")
    if signature and (len(signature) != len(shape) or min(signature) < -1):
        raise corrupt(f"tensor {name!r} has the shape {shape}, but the signature {signature}")
    return tuple(shape), tuple(signature) or None


def _decompressed(stored: Array, compression: int, name: str) -> Array:
    from pipeline.formats.flatbuffer.huffman import decode

    if compression != HUFFMAN:
        raise corrupt(f"tensor {name!r} has the unknown compression type {compression}")
    try:
        return decode(stored)
    except ValueError as error:
        raise corrupt(f"the Huffman stream of tensor {name!r} is damaged ({error})") from error


def _holds_strings(stored: Array, count: int) -> bool:
    """Check a string buffer: the count, each string's start, the last one's end, then the text."""
    size = 4 * (count + 2)
    if len(stored) < size:
        return False
    header = stored[:size].view("<i4").astype(np.int64)
    return bool(header[0] == count and np.diff([size, *header[1:], len(stored)]).min() >= 0)


def _block_grid(tensor: Tensor, scales: Array, block: int) -> Grid:
    if block < 1 or not tensor.shape or tensor.shape[-1] % block:
        raise corrupt(f"the rows of {tensor} do not divide into blocks of {block}")
    if not np.isfinite(scales).all():
        raise corrupt(f"{tensor} has a scale that is not a number")
    return Grid.in_blocks(tensor.dtype, scales, block)


def _grid(params: Any, tensor: Tensor) -> Grid | None:
    scale, axis = params.scale, params.quantizedDimension
    zero = params.zeroPoint if params.zeroPoint is not None and len(params.zeroPoint) else [0]
    if not (fault := _grid_fault(tensor, scale, np.asarray(zero), axis)):
        return Grid.of(tensor.dtype, scale, zero, axis)
    # Converters leave placeholders on floats and on indices, where no kernel reads them.
    if tensor.dtype.numpy.kind in "iu" and (tensor.dtype.bits <= 16 or tensor.is_constant):
        raise corrupt(f"tensor {tensor.name!r} ({tensor.dtype} {list(tensor.shape)}) has {fault}")
    return None


def _grid_fault(tensor: Tensor, scale: Array, zero: Array, axis: int) -> str:
    # Old converters give the bias of a depthwise convolution the axis of its weights.
    sizes = tensor.shape if len(tensor.shape) == 1 else tensor.shape[axis : axis + 1]
    if len(scale) > 1 and (axis < 0 or sizes != (len(scale),)):
        return f"{len(scale)} scales along axis {axis}"
    if len(zero) not in (1, len(scale)):
        return f"{len(scale)} scales, but {len(zero)} zero points"
    least, most = float(scale.min()), float(scale.max())
    # A constant's channel of zeros may have the scale 0.
    if not 0 <= least <= most < math.inf or (least == 0 and not tensor.is_constant):
        return f"the scale {most if least > 0 else least}"
    if tensor.dtype.numpy.kind in "iu":
        # Signed or not: some of ONE's uint8 models have the zero point -128.
        low, high = -(2 ** (tensor.dtype.bits - 1)), 2**tensor.dtype.bits - 1
        if outside := [end for end in (int(zero.min()), int(zero.max())) if not low <= end <= high]:
            return f"the zero point {outside[0]}"
    return ""
