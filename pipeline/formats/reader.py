"""Reads `.circle` and `.tflite` files. Weights stay in the memory-mapped file."""

import io
import math
import mmap
import struct
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import UserError
from pipeline.formats.integrity import check_model
from pipeline.formats.packing import unpack_nibbles
from pipeline.formats.schema import (
    CIRCLE_FIELDS,
    EXTENDED_CODE,
    IDENTIFIERS,
    TYPE_FIELDS,
    Schema,
    schema_of,
)
from pipeline.graph import Array, DType, Graph, Grid, Model, Operator, Options, Signature, Tensor

_LITERT_FIELDS = {circle: litert for litert, circle in CIRCLE_FIELDS.items()}
_TENSOR_EXTRAS = ("isVariable", "sparsity", "hasRank", "variantTensors")
_OPERATOR_EXTRAS = ("customOptions", "customOptionsFormat", "mutatingVariableInputs")
# What the generated code raises when an offset or a length points outside the file.
_DAMAGE = (struct.error, IndexError, KeyError, TypeError, ValueError, OverflowError)


def read_model(path: Path) -> Model:
    try:
        with path.open("rb") as file:
            if path.stat().st_size < 8:
                raise UserError("the file is too short to be a model.")
            return parse_model(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise UserError(f"Cannot read the model {path}: {error.strerror}.") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def parse_model(content: bytes | mmap.mmap) -> Model:
    found = next((f for f, mark in IDENTIFIERS.items() if content[4:8] == mark), None)
    if found is None:
        raise UserError(
            f"not a Circle or LiteRT model: bytes 4 to 7 are {content[4:8]!r}, not CIR0 or TFL3."
        )
    try:
        model = _Reader(content, schema_of(found)).model()
    except _DAMAGE as error:
        raise UserError(f"the file is truncated or corrupt ({error}). Export it again.") from error
    return _with_layer_names(check_model(model))


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _listed(values: Any) -> list[Any]:
    return [] if values is None else np.asarray(values).tolist()


def _pick(items: list[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise UserError(f"the file is corrupt: {what} {index} is out of range (of {len(items)}).")
    return items[index]


def _extras(raw: Any, names: tuple[str, ...]) -> dict[str, Any]:
    found = {name: getattr(raw, name) for name in names}
    return {name: v for name, v in found.items() if isinstance(v, np.ndarray) or v}


def _with_layer_names(model: Model) -> Model:
    """Name each layer after its first output; names that repeat get #1, #2 and so on."""
    total = Counter(op.name for op in model.operators)
    seen: Counter[str] = Counter()
    named = {}
    for op in model.operators:
        seen[op.name] += 1
        unique = op.name and total[op.name] == 1
        named[op] = [replace(op, layer=op.name if unique else f"{op.name}#{seen[op.name]}")]
    return model.replacing(named)


class _Reader:
    def __init__(self, content: bytes | mmap.mmap, schema: Schema) -> None:
        self.content, self.schema = content, schema
        self.raw = schema.get("Model", "T").InitFromPackedBuf(content, 0)
        self.buffers = [self.buffer(raw) for raw in self.raw.buffers or []]
        self.constants: dict[tuple[object, ...], Array] = {}

    def model(self) -> Model:
        raw = self.raw
        if not raw.subgraphs:
            raise UserError("the model has no graph.")
        tensors = [[self.tensor(t) for t in graph.tensors or []] for graph in raw.subgraphs]
        metadata = [(m.name, _pick(self.buffers, m.buffer, "buffer")) for m in raw.metadata or []]
        return Model(
            tuple(map(self.graph, raw.subgraphs, tensors)),
            self.schema.format,
            tuple(map(self.signature, raw.signatureDefs or [])),
            _text(raw.description),
            tuple((_text(name), b"" if data is None else bytes(data)) for name, data in metadata),
            self.attachments(),
        )

    def buffer(self, raw: Any) -> Array | None:
        if raw.offset > 1:
            return np.frombuffer(self.content, np.uint8, raw.size, raw.offset)
        data: Array | None = raw.data
        return data if data is not None and len(data) else None

    def attachments(self) -> tuple[tuple[str, bytes], ...]:
        if b"PK\x05\x06" not in self.content[-(2**16 + 22) :]:
            return ()
        try:
            with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
                return tuple((name, archive.read(name)) for name in archive.namelist())
        except zipfile.BadZipFile:
            return ()  # The weights held the archive's mark by chance.

    def signature(self, raw: Any) -> Signature:
        graph = _pick(self.raw.subgraphs, raw.subgraphIndex, "subgraph")
        inputs, outputs = (
            {_text(entry.name): _listed(side).index(entry.tensorIndex) for entry in entries or []}
            for entries, side in ((raw.inputs, graph.inputs), (raw.outputs, graph.outputs))
        )
        return Signature(_text(raw.signatureKey), raw.subgraphIndex, inputs, outputs)

    def graph(self, raw: Any, tensors: list[Tensor]) -> Graph:
        return Graph(
            tuple(_pick(tensors, i, "tensor") for i in _listed(raw.inputs)),
            tuple(_pick(tensors, i, "tensor") for i in _listed(raw.outputs)),
            tuple(self.operator(op, tensors) for op in raw.operators or []),
            _text(raw.name),
        )

    def tensor(self, raw: Any) -> Tensor:
        name, shape = _text(raw.name), tuple(_listed(raw.shape))
        dtype = self.schema.dtypes.get(raw.type, DType.other)
        extra = _extras(raw, _TENSOR_EXTRAS)
        if dtype is DType.other:
            extra["type"] = self.schema.type_names[raw.type]
        grid = recorded = None
        if params := raw.quantization:
            if params.details is not None:
                raise UserError(f"tensor {name!r} is block-quantized. Give the float model.")
            if _listed(params.scale):
                zeros = _listed(params.zeroPoint) or 0
                grid = Grid.of(dtype, params.scale, zeros, params.quantizedDimension)
            if _listed(params.min) and _listed(params.max):
                recorded = params.min, params.max
        stored = _pick(self.buffers, raw.buffer, "buffer") if raw.buffer else None
        key = raw.buffer, dtype, shape, raw.sparsity is None
        if stored is not None and key not in self.constants:
            self.constants[key] = self.constant(raw, stored, dtype, shape)
        data = self.constants.get(key)
        signature = tuple(_listed(raw.shapeSignature)) or None
        return Tensor(name, dtype, shape, data, grid, recorded, signature, extra)

    def constant(self, raw: Any, stored: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
        if dtype is DType.other:
            return stored
        if raw.sparsity is not None:
            return stored.view(dtype.numpy)
        count = math.prod(shape)
        needed = (count * dtype.bits + 7) // 8
        if needed != len(stored):
            raise UserError(
                f"the file is corrupt: tensor {_text(raw.name)!r} is {dtype} {list(shape)}, "
                f"which takes {needed} bytes, but its buffer has {len(stored)}."
            )
        if dtype.bits == 4:
            return unpack_nibbles(stored, dtype)[:count].reshape(shape)
        return stored.view(dtype.numpy).reshape(shape)

    def operator(self, raw: Any, tensors: list[Tensor]) -> Operator:
        entry = _pick(self.raw.operatorCodes or [], raw.opcodeIndex, "operator code")
        short = entry.deprecatedBuiltinCode
        number = entry.builtinCode if short in (0, EXTENDED_CODE) else short
        if number not in self.schema.code_names:
            raise UserError(f"operator code {number} is not in the schema.")
        code = self.schema.code_names[number]
        extra = _extras(raw, _OPERATOR_EXTRAS)
        if raw.largeCustomOptionsOffset > 1:
            extra["customOptions"] = np.frombuffer(
                self.content, np.uint8, raw.largeCustomOptionsSize, raw.largeCustomOptionsOffset
            )
        if inner := _listed(raw.intermediates):
            extra["intermediates"] = [_pick(tensors, i, "tensor") for i in inner]
        return Operator(
            code,
            tuple(None if i == -1 else _pick(tensors, i, "tensor") for i in _listed(raw.inputs)),
            tuple(_pick(tensors, i, "tensor") for i in _listed(raw.outputs)),
            self.options(raw.builtinOptions or raw.builtinOptions2),
            version=entry.version,
            custom_code=_text(entry.customCode) if code == "CUSTOM" else None,
            extra=extra,
        )

    def options(self, raw: Any) -> Options | None:
        if raw is None:
            return None
        fields = {_LITERT_FIELDS.get(key, key): value for key, value in vars(raw).items()}
        for key in TYPE_FIELDS & fields.keys():
            fields[key] = self.schema.dtypes.get(fields[key], fields[key])
        return Options(type(raw).__name__.removesuffix("T"), fields)
