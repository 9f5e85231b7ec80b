"""Reads and builds the tables of the generated schemas, quickly and strictly."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers.table import Table

from pipeline.formats.flatbuffer.limits import MAX_NAME_BYTES
from pipeline.formats.flatbuffer.schema import Schema

_OFFSET, _LENGTH, _SIZE = (struct.Struct(f"<{code}").unpack_from for code in "iIH")
# More than any table of the schemas has.
_MOST_FIELDS = 32


class _Table(Table):  # type: ignore[misc]
    """Reads its list of fields once, and refuses a string that is cut off."""

    def __init__(self, content: Any, position: int) -> None:
        self.Bytes, self.Pos = content, position
        start = position - _OFFSET(content, position)[0]
        if start < 0:
            raise ValueError("a table lies outside the file")
        count = min(_SIZE(content, start)[0] // 2, _MOST_FIELDS)
        self.fields = struct.unpack_from(f"<{count}H", content, start) + (0,) * _MOST_FIELDS

    def Offset(self, slot: int) -> Any:
        return self.fields[slot >> 1]

    def Get(self, flags: Any, position: int) -> Any:
        return flags.packer_type.unpack_from(self.Bytes, position)[0]

    def GetVectorAsNumpy(self, flags: Any, offset: int) -> Any:
        start, count = self.vector(self.Pos + offset)
        return np.frombuffer(self.Bytes, flags.packer_type.format, count, start)

    def String(self, position: int) -> bytes:
        start, count = self.vector(position)
        if count > MAX_NAME_BYTES or self.Bytes[start + count]:
            raise ValueError("a name has no end")
        return bytes(self.Bytes[start : start + count])

    def vector(self, position: int) -> tuple[int, int]:
        position += _LENGTH(self.Bytes, position)[0]
        return position + 4, _LENGTH(self.Bytes, position)[0]


def strict(accessor: Any) -> Any:
    accessor._tab = _Table(accessor._tab.Bytes, accessor._tab.Pos)
    return accessor


def children(accessor: Any, field: str) -> Iterator[Any]:
    """Yield the accessors of a vector of tables."""
    return map(strict, map(getattr(accessor, field), range(getattr(accessor, field + "Length")())))


class TableBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """Skips the fields that the object API would visit only to leave them at their defaults."""

    def __init__(self, schema: Schema) -> None:
        super().__init__(1 << 16)
        self.get = schema.get

    def table(self, table: str, /, **fields: Any) -> Any:
        """Build a table. Fields are named as in the generated code, and None is absent."""
        get = self.get
        get(table, "Start")(self)
        for field, value in fields.items():
            if value is not None:
                get(table, "Add" + field)(self, value)
        return self.EndObject()

    def text(self, text: str | None) -> Any:
        return self.CreateString(text) if text else None

    def numbers(self, values: Any, dtype: str = "<i4") -> Any:
        return None if values is None else self.CreateNumpyVector(np.asarray(values, dtype))

    def tables(self, offsets: Sequence[int]) -> Any:
        self.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self.PrependUOffsetTRelative(offset)
        return self.EndVector()
