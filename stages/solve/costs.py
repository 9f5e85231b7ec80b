"""What an operator costs at each level, and what a conversion costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import UserError, suggestion
from pipeline.formats.flatbuffer.schema import schema_of
from pipeline.graph import Format, Mode, Operator, Tensor
from pipeline.graph.mode import Level, level_named

# The unit of cost is one 8-bit multiply-accumulate. Wider activations cost this much.
_MAC = {8: 1.0, 16: 4.0, 32: 8.0}
# Moving one byte of activations or weights costs this much.
_BYTE = 1.0
_BIAS_BITS = {8: 32, 16: 64, 32: 32}
# For a level that a table leaves out: the level that stands in for it, and a factor.
_STAND_INS: dict[Level, tuple[Level, float]] = {4: (8, 1.0), 32: (16, 2.0)}
DEFAULT_ROW, CONVERSION_ROW = "DEFAULT", "QUANTIZE"


def stored_size(op: Operator, mode: Mode) -> int:
    """Count the bytes that an operator's float constants take in a mode."""
    constants = [tensor.size for tensor in op.operands if tensor.is_constant and tensor.is_float]
    weights = op.operands[1].size if op.macs and op.operands[1].is_constant else 0
    rest = sum(constants) - weights
    # Beside weights, the rest is the bias, which has the accumulator's width.
    width = _BIAS_BITS[mode.activations.bits] if weights else mode.activations.bits
    return (weights * mode.weights.bits + rest * width) // 8


@dataclass(frozen=True)
class Costs:
    """The built-in model: arithmetic by width, plus the bytes that an operator moves."""

    def operator(self, op: Operator, mode: Mode) -> float:
        moved = sum(t.size for t in (*op.operands, *op.outputs) if t.is_float and not t.is_constant)
        traffic = moved * mode.activations.bits / 8 + stored_size(op, mode)
        return op.macs * _MAC[mode.activations.bits] + _BYTE * traffic

    def conversion(self, tensor: Tensor) -> float:
        return 3 * _BYTE * tensor.size


@dataclass(frozen=True)
class MeasuredCosts(Costs):
    """A user's table of costs per multiply-accumulate, or per output element if there is none."""

    path: Path = field(repr=False)
    rows: Mapping[str, Mapping[Level, float]]

    @staticmethod
    def read(path: Path) -> "MeasuredCosts":
        try:
            # As nodes, since loading would keep only the last of a repeated key.
            root: Any = yaml.compose(path.read_bytes(), yaml.SafeLoader)
            entries = [
                (code.value.strip().upper(), level_named(level.value), float(cost.value))
                for code, row in root.value
                for level, cost in row.value
            ]
        except OSError as error:
            raise UserError(f"Cannot read solver.cost_table {path}: {error.strerror}.") from error
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} must map operator types to their costs by level, such as "
                f"'CONV_2D: {{8: 1.0, 16: 3.5}}' ({type(error).__name__}: {error})."
            ) from error
        rows: dict[str, dict[Level, float]] = {}
        codes = list({code: None for f in Format for code in schema_of(f).codes})
        for code, level, cost in entries:
            if code not in (DEFAULT_ROW, *codes):
                raise UserError(f"{path}: {code} is no operator type.{suggestion(code, codes)}")
            if level not in (4, 8, 16, 32):
                raise UserError(f"{path}: {code} has the level {level}. Use 4, 8, 16 or 32.")
            if not 0 <= cost < math.inf:
                raise UserError(f"{path}: the costs of {code} must be 0 or more.")
            if level in rows.setdefault(code, {}):
                raise UserError(f"{path} gives {code} at level {level} twice. Keep one.")
            rows[code][level] = cost
        return MeasuredCosts(path, rows)

    def look_up(self, code: str, level: Level) -> float:
        for row in (self.rows.get(code, {}), self.rows.get(DEFAULT_ROW, {})):
            if level in row:
                return row[level]
            if level in _STAND_INS and _STAND_INS[level][0] in row:
                return row[_STAND_INS[level][0]] * _STAND_INS[level][1]
        raise UserError(
            f"{self.path} has no cost for {code} at level {level}. Add it, or a 'default' row."
        )

    def operator(self, op: Operator, mode: Mode) -> float:
        units = op.macs or sum(tensor.size for tensor in op.outputs)
        return units * self.look_up(op.code, mode.level)

    def conversion(self, tensor: Tensor) -> float:
        return tensor.size * self.look_up(CONVERSION_ROW, 16)
