"""Reads `solver.cost_table`: a user's costs, by operator type or by operator and shapes."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from pipeline.errors import UserError, some, suggestion
from pipeline.formats.flatbuffer.schema import schema_of
from pipeline.graph import FLOAT, Format, Mode, Model, Operator, Tensor
from pipeline.graph.mode import BLOCKS, Level, level_named
from pipeline.plan.costs import Costs, Times, shaped_name
from pipeline.targets import Target

DEFAULT_ROW = "DEFAULT"
# For a level that a row leaves out: the level that stands in for it, and a factor.
_STAND_INS: dict[Level, tuple[Level, float]] = {
    4: (8, 1.0),
    32: (16, 2.0),
    "w4a16": (16, 1.0),
    "w16a16": (16, 2.0),
    "dynamic4": ("dynamic8", 1.0),
    **{f"dynamic4_b{size.block}": ("dynamic4", 1.0) for size in BLOCKS},
    "dynamic8": (32, 1.0),
    "dynamic8_b32": ("dynamic8", 1.0),
    "weights8": (32, 1.0),
    "weights16": (32, 1.0),
}
_LEVELS = 8, 16, *_STAND_INS
Rows = dict[str, dict[Level, float]]


@dataclass(frozen=True)
class Rates(Costs):
    """Costs by operator type, for a multiply-accumulate or else for an output element."""

    path: Path = field(repr=False)
    rows: Rows

    def look_up(self, code: str, wanted: Level) -> float:
        for row in (self.rows.get(code, {}), self.rows.get(DEFAULT_ROW, {})):
            level, factor = wanted, 1.0
            while level not in row and level in _STAND_INS:
                level, factor = _STAND_INS[level][0], factor * _STAND_INS[level][1]
            if level in row:
                return row[level] * factor
        raise UserError(
            f"{self.path} has no cost for {code} at level {wanted}. Add it, or a 'default' row."
        )

    def operator(self, op: Operator, mode: Mode) -> float:
        units = op.macs or sum(tensor.size for tensor in op.outputs)
        return units * self.look_up(op.code, mode.level)

    def conversion(self, tensor: Tensor, bits: int) -> float:
        return tensor.size * self.look_up("QUANTIZE", 16)


def costs_for(path: Path | None, model: Model, target: Target) -> Costs:
    """The costs that a solver minimizes: a user's table, predicted times, or counted work."""
    rows = read_rows(path) if path else {}
    shaped = [name for name in rows if "->" in name]
    if path and not shaped:
        return Rates(path, rows)
    if not shaped:
        return Times(target.times) if target.times and target.for_speed else Costs()
    if target.times is None or len(shaped) < len(rows):
        raise UserError(
            f"{path} has rows with shapes, as job=profile writes them. They are times on "
            "target=litert, and cannot be mixed with rows by operator type."
        )
    # An operator that was not profiled, such as a gate, is as much slower as the others are.
    ratios = [
        time / max(target.times.microseconds(op, FLOAT), 1e-3)
        for op in model.operators
        if op.macs and (time := rows.get(shaped_name(op), {}).get(32))
    ]
    return Times(target.times, rows, median(ratios or [1.0]))


def read_rows(path: Path) -> Rows:
    try:
        # As nodes, since loading would keep only the last of a repeated key.
        root: Any = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        entries = [
            (name.value.split() or [""], level_named(level.value), float(cost.value))
            for name, row in root.value
            for level, cost in row.value
        ]
    except OSError as error:
        raise UserError(f"Cannot read solver.cost_table {path}: {error.strerror}.") from error
    except (
        yaml.YAMLError,
        AttributeError,
        KeyError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise UserError(
            f"{path} must map operator types to their costs by level, such as "
            f"'CONV_2D: {{8: 1.0, 16: 3.5}}' ({type(error).__name__}: {error})."
        ) from error
    rows: Rows = {}
    codes = list({code: None for f in Format for code in schema_of(f).codes})
    for (code, *shapes), level, cost in entries:
        name = " ".join([code := code.upper(), *map(str.lower, shapes)])
        if code not in (DEFAULT_ROW, *codes) or (shapes and "->" not in shapes):
            raise UserError(f"{path}: {name} is no operator type.{suggestion(name, codes)}")
        if level not in _LEVELS:
            raise UserError(
                f"{path}: {name} has the level {level}. Use one of {some(_LEVELS, 20)}."
            )
        if not 0 <= cost < math.inf:
            raise UserError(f"{path}: the costs of {name} must be 0 or more.")
        if level in rows.setdefault(name, {}):
            raise UserError(f"{path} gives {name} at level {level} twice. Keep one.")
        rows[name][level] = cost
    return rows
