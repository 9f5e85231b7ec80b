"""Reads `.circle` and `.tflite` files. Weights are not copied out of the file's bytes."""

import io
import mmap
import shutil
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from pipeline.errors import UserError
from pipeline.formats.bundle import MAGIC, open_bundle
from pipeline.formats.flatbuffer import limits
from pipeline.formats.flatbuffer.attachments import read_attachments
from pipeline.formats.flatbuffer.integrity import check_model, corrupt, pick
from pipeline.formats.flatbuffer.schema import (
    CIRCLE_FIELDS,
    EXTENDED_CODE,
    IDENTIFIERS,
    TYPE_FIELDS,
    Schema,
    schema_of,
)
from pipeline.formats.flatbuffer.tables import children, strict
from pipeline.formats.flatbuffer.tensors import TensorReader, decoded, listed
from pipeline.graph import Array, Graph, Model, Operator, Options, Signature, Tensor
from pipeline.util.mapped import HELD_BYTES, map_file, path_of

Content = bytes | mmap.mmap | memoryview
_LITERT_FIELDS = {circle: litert for litert, circle in CIRCLE_FIELDS.items()}
# Metadata about operators or tensors by number, which would mislead once they are renumbered.
_BY_NUMBER = (
    "debug_metadata",
    "model_control_dependencies",
    "OfflineMemoryAllocation",
    "ONE_execution_plan_table",
    "ONE_op_table",
    "ONE_source_table",
)
# What the generated code raises when an offset or a length points outside the file.
_DAMAGE = (struct.error, IndexError, TypeError, ValueError, OverflowError)
# A private copy up to this size is kept in memory.
MOST_HELD_BYTES = HELD_BYTES


def read_model(path: Path, scratch: Path | None = None) -> Model:
    """Map a model's file. With a `scratch` folder, read a private copy, which no one can change."""
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise UserError("not a file. Give a .circle, .tflite or .litertlm file.")
        if size < 8:
            raise UserError(f"the file has {size} bytes, too few for a model. Export it again.")
        limits.check_limit("the file's size", size, limits.MAX_FILE_BYTES)
        with path.open("rb") as file:
            if scratch is None:
                return _mapped(file)
            if size <= MOST_HELD_BYTES:
                return parse_model(file.read())
            return _copied(file, scratch)
    except OSError as error:
        raise UserError(f"Cannot read the model {path}: {error.strerror}.") from error
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def _mapped(file: IO[bytes]) -> Model:
    return _parse(map_file(file), file)


def _copied(file: IO[bytes], scratch: Path) -> Model:
    try:
        with TemporaryFile(dir=scratch) as copy:
            # Between paths, the system copies without a detour through this process.
            shutil.copyfile(path_of(file), path_of(copy))
            return _mapped(copy) if copy.seek(0, 2) else parse_model(b"")
    except OSError as error:
        raise UserError(f"cannot copy it to {scratch} for the run: {error.strerror}.") from error


def parse_model(content: bytes) -> Model:
    return _parse(content, io.BytesIO(content))


def _parse(content: Content, file: IO[bytes]) -> Model:
    if content[:8] != MAGIC:
        return _parse_flatbuffer(content, file)
    try:
        bundle, section = open_bundle(memoryview(content))
    except _DAMAGE as error:
        raise UserError(f"the bundle is truncated or corrupt ({error}). Build it again.") from error
    return replace(_parse_flatbuffer(section, io.BytesIO()), bundle=bundle)


def _parse_flatbuffer(content: Content, file: IO[bytes]) -> Model:
    file_format = next((f for f, mark in IDENTIFIERS.items() if content[4:8] == mark), None)
    if file_format is None:
        if content[:23] == b"version https://git-lfs":
            raise UserError("a Git LFS pointer, not the model. Fetch it with `git lfs pull`.")
        mark = bytes(content[4:8])
        raise UserError(
            f"not a Circle or LiteRT model: bytes 4 to 7 are {mark!r}, not CIR0 or TFL3."
        )
    try:
        model = _Reader(content, schema_of(file_format)).model(file)
    except _DAMAGE as error:
        raise UserError(f"the file is truncated or corrupt ({error}). Export it again.") from error
    return check_model(model)


def _layer_names(names: list[str]) -> Iterator[str]:
    """Name each layer after its first output. Names that repeat get #1, #2 and so on."""
    total = Counter(names)
    seen: Counter[str] = Counter()
    for name in names:
        layer = name
        while not layer or total[layer] > (layer == name):
            seen[name] += 1
            layer = f"{name}#{seen[name]}"
        yield layer


class _Reader:
    def __init__(self, content: Content, schema: Schema) -> None:
        self.content, self.schema = content, schema
        self.root = root = strict(schema.get("Model").GetRootAs(content, 0))
        limits.check_limit("the number of graphs", root.SubgraphsLength(), limits.MAX_GRAPHS)
        self.graphs = list(children(root, "Subgraphs"))
        for what, count, most in (
            ("operators", sum(g.OperatorsLength() for g in self.graphs), limits.MAX_OPERATORS),
            ("tensors", sum(g.TensorsLength() for g in self.graphs), limits.MAX_TENSORS),
            ("buffers", root.BuffersLength(), limits.MAX_TENSORS),
            ("operator codes", root.OperatorCodesLength(), limits.MAX_OPERATORS),
            ("signatures", root.SignatureDefsLength(), limits.MAX_GRAPHS),
        ):
            limits.check_limit(f"the number of {what}", count, most)
        self.buffers = [self.buffer(raw) for raw in children(root, "Buffers")]
        self.codes = list(self.unpacked(root, "OperatorCodes", "OperatorCode"))
        self.tensors = TensorReader(schema, self.buffers)

    def unpacked(self, parent: Any, field: str, table: str) -> Iterator[Any]:
        return map(self.schema.get(table, "T").InitFromObj, children(parent, field))

    def model(self, file: IO[bytes]) -> Model:
        if not self.graphs:
            raise corrupt("the model has no graph")
        operators = [list(self.unpacked(g, "Operators", "Operator")) for g in self.graphs]
        tables = list(map(self.tensor_table, self.graphs, operators))
        first_outputs = [
            "".join(pick(tensors, index, "tensor").name for index in listed(op.outputs)[:1])
            for tensors, raws in zip(tables, operators, strict=True)
            for op in raws
        ]
        layers = _layer_names(first_outputs)
        graphs = tuple(
            Graph(
                tuple(pick(tensors, i, "tensor") for i in _side(raw, "Inputs")),
                tuple(pick(tensors, i, "tensor") for i in _side(raw, "Outputs")),
                tuple(self.operator(op, tensors, next(layers)) for op in raws),
                decoded(raw.Name()),
            )
            for raw, tensors, raws in zip(self.graphs, tables, operators, strict=True)
        )
        metadata = [
            (decoded(raw.Name()), bytes(pick(self.buffers, raw.Buffer(), "buffer")))
            for raw in children(self.root, "Metadata")
        ]
        return Model(
            graphs,
            self.schema.format,
            tuple(map(self.signature, children(self.root, "SignatureDefs"))),
            decoded(self.root.Description()),
            tuple(entry for entry in metadata if entry[0] not in _BY_NUMBER),
            read_attachments(file, expected="TFLITE_METADATA" in dict(metadata)),
        )

    def stored(self, offset: int, size: int) -> Array:
        """Return bytes that lie past the FlatBuffer, as in files over 2 GB."""
        return np.frombuffer(self.content, np.uint8, size, offset)

    def buffer(self, raw: Any) -> Array:
        if raw.Offset() > 1:
            return self.stored(raw.Offset(), raw.Size())
        return np.empty(0, np.uint8) if raw.DataIsNone() else raw.DataAsNumpy()

    def tensor_table(self, graph: Any, operators: list[Any]) -> list[Tensor]:
        made = {*_side(graph, "Inputs"), *(i for op in operators for i in listed(op.outputs))}
        return self.tensors.table(list(self.unpacked(graph, "Tensors", "Tensor")), made)

    def signature(self, raw: Any) -> Signature:
        key, graph = decoded(raw.SignatureKey()), pick(self.graphs, raw.SubgraphIndex(), "subgraph")
        sides = []
        for side in ("Inputs", "Outputs"):
            places = {index: at for at, index in reversed(list(enumerate(_side(graph, side))))}
            named = {decoded(entry.Name()): entry.TensorIndex() for entry in children(raw, side)}
            if not places.keys() >= set(named.values()):
                raise corrupt(f"signature {key!r} names {side.lower()} that its graph lacks")
            sides.append({name: places[index] for name, index in named.items()})
        return Signature(key, raw.SubgraphIndex(), *sides)

    def operator(self, raw: Any, tensors: list[Tensor], layer: str) -> Operator:
        entry = pick(self.codes, raw.opcodeIndex, "operator code")
        short = entry.deprecatedBuiltinCode
        number = entry.builtinCode if short in (0, EXTENDED_CODE) else short
        if number not in self.schema.code_names:
            raise corrupt(f"operator code {number} is not in the schema")
        code = self.schema.code_names[number]
        extra = {
            name: value
            for name in ("customOptions", "mutatingVariableInputs")
            if (value := getattr(raw, name)) is not None and len(value)
        }
        if raw.largeCustomOptionsOffset > 1:
            place = raw.largeCustomOptionsOffset, raw.largeCustomOptionsSize
            extra["customOptions"] = self.stored(*place)
        if inner := listed(raw.intermediates):
            extra["intermediates"] = [pick(tensors, i, "tensor") for i in inner]
        return Operator(
            code,
            tuple(None if i == -1 else pick(tensors, i, "tensor") for i in listed(raw.inputs)),
            tuple(pick(tensors, i, "tensor") for i in listed(raw.outputs)),
            self.options(raw.builtinOptions or raw.builtinOptions2),
            layer,
            entry.version,
            decoded(entry.customCode) if code == "CUSTOM" else None,
            extra,
        )

    def options(self, raw: Any) -> Options | None:
        if raw is None:
            return None
        fields = {_LITERT_FIELDS.get(key, key): value for key, value in vars(raw).items()}
        for key in TYPE_FIELDS & fields.keys():
            fields[key] = self.schema.dtypes.get(fields[key], fields[key])
        return Options(type(raw).__name__.removesuffix("T"), fields)


def _side(graph: Any, side: str) -> list[int]:
    """List the indices of a graph's Inputs or Outputs."""
    return [] if getattr(graph, f"{side}IsNone")() else listed(getattr(graph, f"{side}AsNumpy")())
