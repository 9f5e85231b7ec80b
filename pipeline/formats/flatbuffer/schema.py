"""Gives one interface to the two generated schemas, which share almost every table."""

import importlib
from functools import cache
from typing import Any

from pipeline.graph import DType, Format

IDENTIFIERS = {Format.circle: b"CIR0", Format.tflite: b"TFL3"}
# Circle's names for the option fields that LiteRT calls otherwise.
CIRCLE_FIELDS = {"adjX": "adjointLhs", "adjY": "adjointRhs"}
# Option fields that hold a tensor type.
TYPE_FIELDS = {"inDataType", "outDataType", "quantizedBiasType", "outType"}
# Operator codes from here on do not fit the schemas' older one-byte field.
EXTENDED_CODE = 127
# Circle's CompressionType.
HUFFMAN = 1


class Schema:
    """Looks up the generated classes and the enum values of one file format."""

    def __init__(self, file_format: Format) -> None:
        self.format = file_format
        self._module = importlib.import_module(
            "circle_schema.v0_10.circle"
            if file_format is Format.circle
            else "ai_edge_litert.schema_py_generated"
        )
        self.get = cache(self._find)
        self.codes = self._enum("BuiltinOperator")
        self.code_names = {number: name for name, number in self.codes.items()}
        self.type_numbers = self._enum("TensorType")
        self.types = {
            DType[name]: number
            for name, number in self.type_numbers.items()
            if name.lower() in DType.__members__
        }
        self.type_names = {number: name for name, number in self.type_numbers.items()}
        self.dtypes = {number: dtype for dtype, number in self.types.items()}
        self.options = self._enum("BuiltinOptions")
        self.options2 = self._enum("BuiltinOptions2")

    def _enum(self, name: str) -> dict[str, int]:
        return {key: value for key, value in vars(self.get(name)).items() if key[0] != "_"}

    def _find(self, table: str, suffix: str = "") -> Any:
        """Find a generated class or function, such as `get("Tensor", "T")`."""
        home = getattr(self._module, table) if self.format is Format.circle else self._module
        return getattr(home, table + suffix)

    def new(self, table: str, /, **fields: Any) -> Any:
        """Make an object of the object API, without the fields that this schema lacks."""
        made = self.get(table, "T")()
        known = vars(made)
        known.update((key, value) for key, value in fields.items() if key in known)
        return made


@cache
def schema_of(file_format: Format) -> Schema:
    return Schema(file_format)
