"""Writes `.circle` and `.tflite` files without copying the weights."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np

from pipeline.errors import UserError
from pipeline.formats.packing import pack_nibbles
from pipeline.formats.schema import (
    CIRCLE_FIELDS,
    EXTENDED_CODE,
    IDENTIFIERS,
    TYPE_FIELDS,
    schema_of,
)
from pipeline.graph import Array, DType, Format, Graph, Model, Operator, Signature, Tensor

ALIGNMENT = 16
# A FlatBuffer ends at 2 GB. Past this many bytes of weights, buffers are stored by file offset.
INLINE_LIMIT = 2**31 - 2**26


def write_model(model: Model, path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(_Writer(model).chunks())
    if model.attachments:
        with zipfile.ZipFile(path, "a") as archive:
            for name, content in model.attachments:
                archive.writestr(zipfile.ZipInfo(name), content)


def serialize(model: Model) -> bytes:
    """The model's file, less its attachments."""
    return b"".join(_Writer(model).chunks())


def file_size(model: Model) -> int:
    """The size of what `write_model` writes."""
    archive = sum(76 + 2 * len(name.encode()) + len(data) for name, data in model.attachments)
    return sum(map(len, _Writer(model).chunks())) + (archive and archive + 22)


class _Inline:
    """A Buffer table whose vector lies `distance` bytes past the end of the built tables."""

    def __init__(self, writer: "_Writer", distance: int) -> None:
        self.schema, self.distance = writer.schema, distance

    def Pack(self, builder: Any) -> Any:
        self.schema.get("Buffer", "Start")(builder)
        # The builder measures from its end backwards, so what follows it is negative.
        self.schema.get("Buffer", "AddData")(builder, -self.distance)
        return self.schema.get("Buffer", "End")(builder)


class _Writer:
    def __init__(self, model: Model) -> None:
        self.model, self.schema = model, schema_of(model.format)
        self.contents: list[Array] = []
        self.alike: dict[tuple[int, int], list[int]] = {}
        self.codes: dict[tuple[str, str | None, int], int] = {}

    def chunks(self) -> Iterator[bytes | memoryview]:
        """The tables, then each buffer: aligned, and after its length."""
        model, new = self.model, self.schema.new
        root = new("Model", description=model.description or None)
        root.version = 3 if model.format is Format.tflite else 0
        root.subgraphs = [self.graph(graph) for graph in model.graphs]
        root.operatorCodes = [self.code(*key) for key in self.codes]
        root.signatureDefs = [self.signature(s, root) for s in model.signatures] or None
        root.metadata = [
            new("Metadata", name=name, buffer=self.buffer(np.frombuffer(data, np.uint8)))
            for name, data in model.metadata
        ] or None
        starts, end = [], 0
        for content in self.contents:
            starts.append(end + 4 + -(end + 4) % ALIGNMENT)
            end = starts[-1] + len(content)
        if end < INLINE_LIMIT:
            yield self.tables(root, [_Inline(self, start - 4) for start in starts])
        else:
            stored = [
                new("Buffer", offset=start, size=len(content))
                for start, content in zip(starts, self.contents, strict=True)
            ]
            shift = len(self.tables(root, stored))
            for buffer in stored:
                buffer.offset += shift
            yield self.tables(root, stored)
        end = 0
        for start, content in zip(starts, self.contents, strict=True):
            yield bytes(start - 4 - end) + struct.pack("<I", len(content) % 2**32)
            yield content.data
            end = start + len(content)
        # XNNPACK may read a little past the end of a buffer.
        yield bytes(ALIGNMENT + -end % ALIGNMENT)

    def tables(self, root: Any, buffers: list[Any]) -> bytes:
        root.buffers = [self.schema.new("Buffer"), *buffers]
        builder = flatbuffers.Builder(1 << 16)
        builder.Prep(ALIGNMENT, 0)
        builder.Finish(root.Pack(builder), IDENTIFIERS[self.model.format])
        return bytes(builder.Output())

    def buffer(self, values: Array) -> int:
        """The index of a buffer with these bytes; equal constants share one."""
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if not len(content):
            return 0
        glance = zlib.crc32(content[:: 1 + len(content) // 256].tobytes())
        candidates = self.alike.setdefault((len(content), glance), [])
        for index in candidates:
            if np.array_equal(self.contents[index - 1], content):
                return index
        self.contents.append(content)
        candidates.append(len(self.contents))
        return len(self.contents)

    def code(self, code: str, custom_code: str | None, version: int) -> Any:
        if code not in self.schema.codes:
            raise UserError(f"A {self.model.format.value} file cannot hold the operator {code}.")
        number = self.schema.codes[code]
        return self.schema.new(
            "OperatorCode",
            builtinCode=number,
            deprecatedBuiltinCode=min(number, EXTENDED_CODE),
            customCode=custom_code,
            version=version,
        )

    def signature(self, signature: Signature, root: Any) -> Any:
        graph = root.subgraphs[signature.graph]
        inputs, outputs = (
            [self.schema.new("TensorMap", name=n, tensorIndex=side[at]) for n, at in named.items()]
            for named, side in (
                (signature.inputs, graph.inputs),
                (signature.outputs, graph.outputs),
            )
        )
        return self.schema.new(
            "SignatureDef",
            signatureKey=signature.key,
            subgraphIndex=signature.graph,
            inputs=inputs,
            outputs=outputs,
        )

    def graph(self, graph: Graph) -> Any:
        inner = [t for op in graph.operators for t in op.extra.get("intermediates", ())]
        index = {tensor: i for i, tensor in enumerate(dict.fromkeys(graph.tensors + inner))}
        return self.schema.new(
            "SubGraph",
            name=graph.name or None,
            tensors=[self.tensor(tensor) for tensor in index],
            inputs=[index[tensor] for tensor in graph.inputs],
            outputs=[index[tensor] for tensor in graph.outputs],
            operators=[self.operator(op, index) for op in graph.operators],
        )

    def tensor(self, tensor: Tensor) -> Any:
        raw = self.schema.new("Tensor", **tensor.extra)
        raw.name, raw.shape = tensor.name or None, tensor.shape
        raw.shapeSignature = tensor.shape_signature
        stored = tensor.extra.get("type", tensor.dtype.name.upper())
        raw.type = getattr(self.schema.get("TensorType"), stored, None)
        if raw.type is None:
            raise UserError(f"A {self.model.format.value} file cannot hold {stored} tensors.")
        if tensor.data is not None:
            packed = tensor.dtype.bits == 4
            raw.buffer = self.buffer(pack_nibbles(tensor.data) if packed else tensor.data)
        if tensor.grid or tensor.recorded:
            raw.quantization = params = self.schema.new("QuantizationParameters")
            if grid := tensor.grid:
                params.scale, params.zeroPoint = grid.scale, grid.zero_point
                params.quantizedDimension = grid.axis
            if tensor.recorded:
                params.min, params.max = (np.asarray(x, np.float32) for x in tensor.recorded)
        return raw

    def operator(self, op: Operator, index: dict[Tensor, int]) -> Any:
        raw = self.schema.new("Operator", **op.extra)
        key = op.code, op.custom_code, op.version
        raw.opcodeIndex = self.codes.setdefault(key, len(self.codes))
        raw.inputs = [-1 if tensor is None else index[tensor] for tensor in op.inputs]
        raw.outputs = [index[tensor] for tensor in op.outputs]
        raw.intermediates = raw.intermediates and [index[tensor] for tensor in raw.intermediates]
        if op.options:
            table, fields = op.options.table, dict(op.options.fields)
            for name in TYPE_FIELDS & fields.keys():
                if isinstance(fields[name], DType):
                    fields[name] = self.schema.types[fields[name]]
            fields |= {circle: fields[n] for n, circle in CIRCLE_FIELDS.items() if n in fields}
            if table in self.schema.options:
                raw.builtinOptionsType = self.schema.options[table]
                raw.builtinOptions = self.schema.new(table, **fields)
            elif table in self.schema.options2:
                raw.builtinOptions2Type = self.schema.options2[table]
                raw.builtinOptions2 = self.schema.new(table, **fields)
        return raw
