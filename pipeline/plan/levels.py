"""`solver.levels`: the precisions that a run may choose from."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pipeline.errors import UserError
from pipeline.graph import DType
from pipeline.targets import FLOAT, Precision, Target

_SPELLINGS = {
    4: ("4", "int4", "w4"),
    8: ("8", "int8", "uint8"),
    16: ("16", "int16"),
    32: ("32", "float", "float32"),
}


def available(target: Target) -> list[int]:
    """4 is for 4-bit weights under 8-bit activations, and 32 for float."""
    return [4] * target.takes_int4 + [t.bits for t in target.weights] + [32] * target.native


def level_named(name: object) -> int:
    """Raises KeyError for a name that is no level."""
    levels = {spelling: level for level, names in _SPELLINGS.items() for spelling in names}
    return levels[str(name).strip().lower()]


def allowed_levels(given: Sequence[Any] | None, target: Target) -> list[int]:
    if given is None:
        return available(target)
    with suppress(KeyError):
        if (levels := set(map(level_named, given))) and levels <= set(available(target)):
            return sorted(levels)
    raise UserError(
        f"solver.levels is {list(given)}. target={target.name} runs {available(target)}."
    )


def level_of(precision: Precision) -> int:
    return (
        4 if precision.weights is DType.int4 and precision.dtype.bits == 8 else precision.dtype.bits
    )


def at_level(level: int, default: Precision, target: Target) -> Precision:
    """A level's precision, as like the default as it can be."""
    if level == level_of(default):
        return default
    if level == 32:
        return FLOAT
    dtype = DType.int16 if level == 16 else target.narrow
    kept = default.granularity in target.granularities[dtype]
    return target.precision(dtype, default.granularity if kept else None, min(level, 8))
