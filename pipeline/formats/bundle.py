"""Reads and writes `.litertlm` bundles: a header, and sections of which one holds the model."""

import struct
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.errors import UserError, installing
from pipeline.formats.flatbuffer.tables import children
from pipeline.graph.model import Bundle, Format, Model

MAGIC, SUFFIX = b"LITERTLM", ".litertlm"
_LANGUAGE_MODEL = b"tf_lite_prefill_decode"
_MOST_TOKENIZER_BYTES = 2**28
_COPIED_BYTES = 2**24
# Where the table of a section lists its offsets.
_BEGIN_FIELD, _END_FIELD = 6, 8


class _Header:
    """A copy of a bundle's header, which is changed in place so that the rest stays as it is."""

    def __init__(self, content: memoryview) -> None:
        try:
            from litert_lm_builder import litertlm_core, litertlm_header_schema_py_generated
        except ImportError as error:
            raise UserError(
                f"a .litertlm file needs litert-lm-builder. {installing('litertlm')}"
            ) from error
        self.core, self.schema = litertlm_core, litertlm_header_schema_py_generated
        (major,) = struct.unpack_from("<I", content, len(MAGIC))
        if major != self.core.LITERTLM_MAJOR_VERSION:
            raise UserError(f"the bundle is of version {major}. Upgrade litert-lm-builder.")
        (end,) = struct.unpack_from("<Q", content, self.core.HEADER_END_LOCATION_BYTE_OFFSET)
        self.bytes = bytearray(content[: min(end, _COPIED_BYTES)])
        start = self.core.HEADER_BEGIN_BYTE_OFFSET
        self.root = self.schema.LiteRTLMMetaData.GetRootAs(self.bytes, start)
        self.sections = _listed(self.root.SectionMetadata(), "Objects")

    def of_kind(self, kind: str) -> list[Any]:
        number = getattr(self.schema.AnySectionDataType, kind)
        return [section for section in self.sections if section.DataType() == number]

    def text(self, pairs: list[Any], key: bytes) -> bytes:
        for pair in pairs:
            if pair.Key() == key and pair.ValueType() == self.schema.VData.StringValue:
                value = self.schema.StringValue()
                value.Init(self.bytes, pair.Value().Pos)
                return bytes(value.Value() or b"")
        return b""

    def move(self, section: Any, start: int, end: int) -> None:
        for field, offset in ((_BEGIN_FIELD, start), (_END_FIELD, end)):
            struct.pack_into(
                "<Q", self.bytes, section._tab.Pos + section._tab.Offset(field), offset
            )


def _listed(table: Any, field: str) -> list[Any]:
    return [*children(table, field)] if table else []


def open_bundle(content: memoryview) -> tuple[Bundle, memoryview]:
    """Return a bundle, and the bytes of its language model, or else of its only model."""
    header = _Header(content)
    if not all(0 < x.BeginOffset() <= x.EndOffset() <= len(content) for x in header.sections):
        raise ValueError("a section lies outside the file")
    models = header.of_kind("TFLiteModel")
    kinds = [header.text(_listed(x, "Items"), b"model_type").lower() for x in models]
    chosen = [x for x, kind in zip(models, kinds, strict=True) if kind == _LANGUAGE_MODEL]
    if len(chosen := chosen or models) != 1:
        raise UserError(
            f"the bundle holds {len(models)} models, and not exactly one of the type "
            f"{_LANGUAGE_MODEL.decode()}. Unpack it, and give one .tflite file."
        )
    own = chosen[0]
    return Bundle(content, header.sections.index(own)), content[own.BeginOffset() : own.EndOffset()]


def is_bundled(model: Model) -> bool:
    """Whether a model goes back into a bundle. One that has changed its format cannot."""
    return model.bundle is not None and model.format is Format.tflite


def _laid_out(bundle: Bundle, size: int, digest: str) -> tuple[bytes, list[tuple[int, int, int]]]:
    """The header for a model of this size, and each section's new start, old start and size."""
    header, places = _Header(bundle.content), []
    identity = header.text(_listed(header.root.SystemMetadata(), "Entries"), b"uuid")
    end = len(header.bytes)
    for index, section in enumerate(header.sections):
        length = size if index == bundle.section else section.EndOffset() - section.BeginOffset()
        start = end + -end % header.core.BLOCK_SIZE
        places.append((start, section.BeginOffset(), length))
        header.move(section, start, end := start + length)
    # Other weights make another model, which must not pass for the source.
    own = str(uuid.uuid5(uuid.NAMESPACE_OID, digest)).encode()
    return bytes(header.bytes).replace(identity, own, len(identity) == len(own)), places


def bundle_size(bundle: Bundle, size: int) -> int:
    """Count the bytes of a bundle whose model has this size."""
    start, _, length = _laid_out(bundle, size, "")[1][-1]
    return start + length


def bundle_chunks(bundle: Bundle, model: Path, digest: str) -> Iterator[bytes | memoryview]:
    """Yield a bundle with this model file, and with every other section as it was."""
    header, places = _laid_out(bundle, model.stat().st_size, digest)
    yield header
    end = len(header)
    for index, (start, old, length) in enumerate(places):
        yield bytes(start - end)
        end = start + length
        if index != bundle.section:
            yield bundle.content[old : old + length]
            continue
        with model.open("rb") as file:
            yield from iter(lambda: file.read(_COPIED_BYTES), b"")


def bundled_tokenizer(model: Model) -> str | None:
    """The text of the tokenizer.json that came with a model, if one did."""
    if model.bundle is None:
        return None
    content = model.bundle.content
    for section in _Header(content).of_kind("HF_Tokenizer_Zlib"):
        # The first eight bytes hold the size of the text.
        stream = content[section.BeginOffset() + 8 : section.EndOffset()]
        try:
            return zlib.decompressobj().decompress(stream, _MOST_TOKENIZER_BYTES).decode()
        except (zlib.error, UnicodeDecodeError) as error:
            raise UserError(f"The tokenizer in model.path is damaged: {error}.") from error
    return None
