"""Reads what the metadata for MediaPipe's tasks, metadata_schema.fbs, says about the inputs."""

import struct
from typing import NamedTuple

from flatbuffers import number_types
from flatbuffers.table import Table

from pipeline.graph import Model

NAME = "TFLITE_METADATA"
# The fields' places in their tables. No package that we depend on has this schema's classes.
_SUBGRAPHS, _INPUTS, _PROCESS_UNITS, _OPTIONS_TYPE, _OPTIONS, _MEAN, _STD = 10, 8, 12, 4, 6, 4, 6
_NORMALIZATION = 1


class Normalization(NamedTuple):
    """A pixel becomes (pixel - mean) / std. Each has one value, or one for each channel."""

    mean: list[float]
    std: list[float]


def normalizations(model: Model) -> dict[int, Normalization]:
    """Return the stated normalizations by the input's position. Damaged metadata states none."""
    content, found = dict(model.metadata).get(NAME, b""), {}
    try:
        root = Table(content, struct.unpack_from("<I", content)[0])
        for position, tensor in enumerate(_tables(_tables(root, _SUBGRAPHS)[0], _INPUTS)):
            for unit in _tables(tensor, _PROCESS_UNITS):
                if unit.GetSlot(_OPTIONS_TYPE, 0, number_types.Uint8Flags) == _NORMALIZATION:
                    options = Table(content, unit.Indirect(unit.Pos + unit.Offset(_OPTIONS)))
                    found[position] = Normalization(_floats(options, _MEAN), _floats(options, _STD))
    except (struct.error, IndexError, TypeError, ValueError):
        return {}
    return found


def _tables(table: Table, field: int) -> list[Table]:
    if not (at := table.Offset(field)):
        return []
    places = range(table.Vector(at), table.Vector(at) + 4 * table.VectorLen(at), 4)
    return [Table(table.Bytes, table.Indirect(place)) for place in places]


def _floats(table: Table, field: int) -> list[float]:
    at = table.Offset(field)
    return table.GetVectorAsNumpy(number_types.Float32Flags, at).tolist() if at else []
