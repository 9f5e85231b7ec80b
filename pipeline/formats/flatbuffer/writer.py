"""Writes `.circle` and `.tflite` files without copying the weights."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.formats.bundle import bundle_size, is_bundled
from pipeline.formats.flatbuffer import ggml
from pipeline.formats.flatbuffer.attachments import append_attachments, attachments_size
from pipeline.formats.flatbuffer.buffers import ALIGNMENT, Buffers, Packing
from pipeline.formats.flatbuffer.packing import raw_bytes, stored_bytes
from pipeline.formats.flatbuffer.schema import (
    CIRCLE_FIELDS,
    EXTENDED_CODE,
    HUFFMAN,
    IDENTIFIERS,
    TYPE_FIELDS,
    schema_of,
)
from pipeline.formats.flatbuffer.tables import TableBuilder
from pipeline.graph import (
    Array,
    DType,
    Format,
    Graph,
    Model,
    Operator,
    Options,
    Signature,
    Tensor,
    constant,
)

# A FlatBuffer ends at 2 GB. Past this many bytes of weights, buffers are stored by file offset.
INLINE_LIMIT = 2**31 - 2**26
# Tensors share equal lists of at least this many scales or zero points.
LEAST_SHARED = 512


def write_model(model: Model, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(chunks(model))
        append_attachments(file, model.attachments)


def serialize(model: Model) -> bytes:
    """Return the model's file, less its attachments."""
    return b"".join(chunks(model))


def file_size(model: Model) -> int:
    """Count the bytes that `write_model` writes, or those of the bundle that will hold them."""
    tables, buffers = _laid_out(model)
    size = len(tables) + buffers.size + attachments_size(model.attachments)
    return bundle_size(model.bundle, size) if model.bundle and is_bundled(model) else size


def chunks(model: Model) -> Iterator[bytes | memoryview]:
    """Yield the model's file, less its attachments, without ever holding all of it."""
    tables, buffers = _laid_out(model)
    yield tables
    yield from buffers.chunks()


def _laid_out(model: Model) -> tuple[bytes, Buffers]:
    buffers = Buffers()
    tables = _Tables(model, buffers).finish()
    if buffers.end >= INLINE_LIMIT:
        # Offsets count from the file's start, so they must wait for the size of the tables.
        tables = _Tables(model, buffers).finish(len(tables))
    return tables, buffers


def _scales(weights: Tensor) -> Tensor:
    assert weights.grid
    scales = weights.grid.scale.reshape(*weights.shape[:-1], -1)
    return constant(f"{weights.name}_scales", scales, DType.float16)


class _Tables:
    def __init__(self, model: Model, buffers: Buffers) -> None:
        self.model, self.buffers, self.schema = model, buffers, schema_of(model.format)
        self.b = TableBuilder(self.schema)
        self.b.Prep(ALIGNMENT, 0)
        self.codes: dict[tuple[str, str | None, int], int] = {}
        self.indices: list[dict[Tensor, int]] = []
        # Few shapes and options differ, and tables may share them.
        self.shapes: dict[tuple[int, ...] | None, int] = {}
        self.vectors: dict[tuple[str, bytes], int] = {}
        self.option_fields: dict[tuple[object, ...], dict[str, int]] = {}

    def finish(self, own_size: int = 0) -> bytes:
        model, b = self.model, self.b
        graphs = [self.graph(graph) for graph in model.graphs]
        metadata = [
            b.table("Metadata", Name=b.CreateString(name), Buffer=self.buffers.index(content))
            for name, data in model.metadata
            for content in [np.frombuffer(data, np.uint8)]
        ]
        signatures = [self.signature(signature) for signature in model.signatures]
        stored = [
            # The builder measures from its end backwards, so what follows it is negative.
            b.table("Buffer", Data=4 - start)
            if self.buffers.end < INLINE_LIMIT
            else b.table("Buffer", Offset=own_size + start, Size=size)
            for start, size in zip(self.buffers.starts, self.buffers.sizes, strict=True)
        ]
        root = b.table(
            "Model",
            Version=3 if model.format is Format.tflite else 0,
            OperatorCodes=b.tables([self.code(*key) for key in self.codes]),
            Subgraphs=b.tables(graphs),
            Description=b.text(model.description),
            Buffers=b.tables([b.table("Buffer"), *stored]),
            Metadata=b.tables(metadata) if metadata else None,
            SignatureDefs=b.tables(signatures) if signatures else None,
        )
        b.Finish(root, IDENTIFIERS[model.format])
        return bytes(b.Output())

    def cannot_hold(self, what: str) -> UserError:
        return UserError(f"A {self.model.format.value} file cannot hold {what}.")

    def code(self, code: str, custom_code: str | None, version: int) -> Any:
        if code not in self.schema.codes:
            raise self.cannot_hold(f"the operator {code}")
        number = self.schema.codes[code]
        return self.b.table(
            "OperatorCode",
            DeprecatedBuiltinCode=min(number, EXTENDED_CODE),
            CustomCode=self.b.text(custom_code),
            Version=version,
            BuiltinCode=number,
        )

    def signature(self, signature: Signature) -> Any:
        b, graph, index = self.b, self.model.graphs[signature.graph], self.indices[signature.graph]

        def side(named: Any, tensors: tuple[Tensor, ...]) -> Any:
            entries = [(b.CreateString(name), index[tensors[at]]) for name, at in named.items()]
            return b.tables([b.table("TensorMap", Name=n, TensorIndex=i) for n, i in entries])

        return b.table(
            "SignatureDef",
            Inputs=side(signature.inputs, graph.inputs),
            Outputs=side(signature.outputs, graph.outputs),
            SignatureKey=b.CreateString(signature.key),
            SubgraphIndex=signature.graph,
        )

    def graph(self, graph: Graph) -> Any:
        b = self.b
        inner = [t for op in graph.operators for t in op.extra.get("intermediates", ())]
        index = {tensor: i for i, tensor in enumerate(dict.fromkeys(graph.tensors + inner))}
        self.indices.append(index)
        # LiteRT's weights in blocks name a tensor with their scales, which no operator reads.
        blocks = [t for t in index if t.block and self.model.format is Format.tflite]
        scales = {tensor: len(index) + at for at, tensor in enumerate(blocks)}
        tensors = [self.tensor(t, scales.get(t)) for t in (*index, *map(_scales, blocks))]
        return b.table(
            "SubGraph",
            Tensors=b.tables(tensors),
            Inputs=b.numbers([index[tensor] for tensor in graph.inputs]),
            Outputs=b.numbers([index[tensor] for tensor in graph.outputs]),
            Operators=b.tables([self.operator(op, index) for op in graph.operators]),
            Name=b.text(graph.name),
        )

    def shape(self, sizes: tuple[int, ...] | None) -> Any:
        if sizes not in self.shapes:
            self.shapes[sizes] = self.b.numbers(sizes)
        return self.shapes[sizes]

    def tensor(self, tensor: Tensor, scales: int | None) -> Any:
        b, extra = self.b, tensor.extra
        kind = extra["type"] if tensor.dtype is DType.other else tensor.dtype.name.upper()
        if kind not in self.schema.type_numbers:
            raise self.cannot_hold(f"{kind} tensors")
        fields: dict[str, Any] = {}
        if tensor.block and scales is None:
            kind, fields = self.ggml(tensor)
        elif "huffman" in extra:
            fields = {"Buffer": self.buffers.index(extra["huffman"]), "CompressionType": HUFFMAN}
        elif tensor.is_constant and tensor.dtype.bits == 4:
            nibbles = Packing(partial(stored_bytes, tensor), (tensor.size + 1) // 2)
            fields = {"Buffer": self.buffers.index(raw_bytes(tensor), nibbles)}
        elif tensor.is_constant:
            fields = {"Buffer": self.buffers.index(raw_bytes(tensor))}
        if scales is not None:
            fields["Quantization"] = self.blockwise(tensor, scales)
        elif (tensor.grid or tensor.recorded) and not tensor.block:
            fields["Quantization"] = self.quantization(tensor)
        if extra:
            variants = [variant.Pack(b) for variant in extra.get("variantTensors", ())]
            fields |= {
                "Sparsity": extra["sparsity"].Pack(b) if tensor.is_sparse else None,
                "VariantTensors": b.tables(variants) if variants else None,
                "IsVariable": extra.get("isVariable"),
                "HasRank": extra.get("hasRank"),
            }
        return b.table(
            "Tensor",
            Shape=self.shape(tensor.shape),
            ShapeSignature=self.shape(tensor.shape_signature),
            Name=b.text(tensor.name),
            **fields,
            Type=self.schema.type_numbers[kind] or None,
        )

    def ggml(self, tensor: Tensor) -> tuple[str, dict[str, Any]]:
        """Return the type of weights in blocks in a Circle file, and the field of their buffer."""
        data, grid = tensor.data, tensor.grid
        assert data is not None and grid
        if grid.block != ggml.BLOCK:
            raise self.cannot_hold(f"blocks of {grid.block}")
        kind = next(name for name, dtype in ggml.TYPES.items() if dtype is tensor.dtype)
        encode = partial(ggml.encode, data, grid.scale, tensor.dtype)
        size = len(grid.scale) * ggml.block_bytes(tensor.dtype)
        packing = Packing(encode, size, hashlib.sha256(grid.scale.tobytes()).digest())
        return kind, {"Buffer": self.buffers.index(raw_bytes(tensor), packing)}

    def blockwise(self, tensor: Tensor, scales: int) -> Any:
        if tensor.dtype is not DType.int4:
            raise self.cannot_hold(f"{tensor.dtype} in blocks")
        b, table = self.b, "BlockwiseQuantization"
        details = b.table(table, Scales=scales, ZeroPoints=-1, BlockSize=tensor.block)
        kind = getattr(self.schema.get("QuantizationDetails"), table)
        return b.table("QuantizationParameters", DetailsType=kind, Details=details)

    def vector(self, values: Array | None, dtype: str) -> Any:
        """Write scales or zero points. Long ones are stored once for all tensors that have them."""
        if values is None or len(values) < LEAST_SHARED:
            return self.b.numbers(values, dtype)
        if (key := (dtype, values.tobytes())) not in self.vectors:
            self.vectors[key] = self.b.numbers(values, dtype)
        return self.vectors[key]

    def quantization(self, tensor: Tensor) -> Any:
        b, grid, (low, high) = self.b, tensor.grid, tensor.recorded or (None, None)
        return b.table(
            "QuantizationParameters",
            Min=b.numbers(low, "<f4"),
            Max=b.numbers(high, "<f4"),
            Scale=self.vector(grid.scale if grid else None, "<f4"),
            ZeroPoint=self.vector(grid.zero_point if grid else None, "<i8"),
            QuantizedDimension=grid and grid.axis,
        )

    def operator(self, op: Operator, index: dict[Tensor, int]) -> Any:
        b, extra = self.b, op.extra
        fields = self.options(op.options) if op.options else {}
        if extra:
            inner = [index[tensor] for tensor in extra.get("intermediates", ())]
            fields = {
                "CustomOptions": b.numbers(extra.get("customOptions"), "u1"),
                "MutatingVariableInputs": b.numbers(extra.get("mutatingVariableInputs"), "?"),
                "Intermediates": b.numbers(inner or None),
                **fields,
            }
        key = op.code, op.custom_code, op.version
        return b.table(
            "Operator",
            OpcodeIndex=self.codes.setdefault(key, len(self.codes)),
            Inputs=b.numbers([-1 if tensor is None else index[tensor] for tensor in op.inputs]),
            Outputs=b.numbers([index[tensor] for tensor in op.outputs]),
            **fields,
        )

    def options(self, options: Options) -> dict[str, int]:
        """Return the operator's fields that hold these options."""
        schema, table, fields = self.schema, options.table, dict(options.fields)
        values = (tuple(v) if isinstance(v, list | np.ndarray) else v for v in fields.values())
        key = table, *fields, *values
        if key not in self.option_fields:
            for name in TYPE_FIELDS & fields.keys():
                fields[name] = schema.types.get(fields[name], fields[name])
            fields |= {circle: fields[n] for n, circle in CIRCLE_FIELDS.items() if n in fields}
            slot, number = "BuiltinOptions", schema.options.get(table)
            if number is None:
                slot, number = "BuiltinOptions2", schema.options2.get(table)
            if number is None:
                self.option_fields[key] = {}
            else:
                packed = schema.new(table, **fields).Pack(self.b)
                self.option_fields[key] = {slot: packed, f"{slot}Type": number}
        return self.option_fields[key]
