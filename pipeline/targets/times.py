"""Predicts how long operators take on a runtime, from rates that were measured once.

An operator's time is the sum, over the kinds of work that `work_of` counts, of its amount of that
work times the rate for its type and mode. No clock is read, so a prediction is the same anywhere.
"""

import json
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

from pipeline.graph import Granularity, Mode, Operator, Trait
from pipeline.graph.mode import Compute
from pipeline.graph.ops import CONVOLUTIONS

Rates = Mapping[str, float]
"""Nanoseconds for a unit of each kind of work."""
OTHER = "OTHER"
"""The row of the operator types that have none of their own."""
# About this many elements of inputs and outputs stay in a core's own cache.
_CACHED_ELEMENTS = 2**18
# With more than this many values under its window, a depthwise filter leaves the fastest cache.
_NEAREST_ELEMENTS = 5000
# Scaling the sum of a block takes as long as the products of this many weights.
_BLOCK_OVERHEAD = 21


def _padded(count: float, multiple: int) -> int:
    return math.ceil(count / multiple) * multiple


def work_of(op: Operator) -> dict[str, float]:
    """Counts an operator's work. Kernels compute whole tiles of channels, so some round up."""
    inputs = sum(t.size for t in op.operands[: 1 if op.layout else None] if not t.is_constant)
    outputs = sum(t.size for t in op.outputs)
    work = {"calls": 1.0, "inputs": inputs, "outputs": outputs}
    work["uncached"] = max(inputs + outputs - _CACHED_ELEMENTS, 0)
    if not (op.macs and outputs):
        return work | {"runs": _runs(op)}
    channels = op.outputs[0].shape[-1]
    taps = math.prod(op.operands[1].shape[1:3]) if op.code in CONVOLUTIONS else 1
    depth, rows = op.macs / outputs / taps, outputs / channels
    by_16, by_32 = (rows * _padded(channels, tile) * taps for tile in (16, 32))
    # Weights that are no constant are packed in each run, which is slower across their rows.
    packing = "packed_rows" if op.option("adjY") else "packed_columns"
    return work | {
        **dict.fromkeys(("weights", "packed_rows", "packed_columns"), 0),
        "weights" if op.operands[1].is_constant else packing: op.operands[1].size,
        "rows": rows,
        "tiles": by_16 / taps,
        "taps": by_16,
        "spilled_taps": by_16 * (taps * channels > _NEAREST_ELEMENTS),
        "macs_by_16": by_16 * depth,
        "macs_by_32": by_32 * depth,
        "macs_by_16x8": by_16 * _padded(depth, 8),
    }


def _runs(op: Operator) -> float:
    """The number of stretches of neighbouring elements, each of which takes a call of a kernel."""
    tensors = [t for t in (*op.operands, *op.outputs) if t.size > 1]
    largest = max((t for t in tensors if not t.is_constant), key=lambda t: t.size, default=None)
    if largest is None or (op.has(Trait.ELEMENTWISE) and len({t.size for t in tensors}) == 1):
        return 0
    stretch = largest.shape[-1]
    if op.code == "TRANSPOSE" and op.operands[1].is_constant:
        stretch = stretch if op.operands[1].values[-1] == len(largest.shape) - 1 else 16
    return largest.size / stretch


class TimeTable:
    """The measured rates of one runtime on one processor, by operator type and level."""

    def __init__(self, path: Path, as_written: Callable[[Operator, Mode], Operator]) -> None:
        self.path, self.as_written = path, as_written
        """It gives an operator the type and shapes that the target writes for a mode."""

    @cached_property
    def rates(self) -> Mapping[str, Mapping[str, Rates]]:
        rows: dict[str, dict[str, Rates]] = json.loads(self.path.read_bytes())
        return rows

    def microseconds(self, op: Operator, mode: Mode) -> float:
        """The time of an operator that runs alone in a mode."""
        if mode.block:
            plain = self.microseconds(op, mode._replace(granularity=Granularity.channel))
            return plain * (1 + _BLOCK_OVERHEAD / mode.block * bool(op.macs))
        level = str(32 if mode.compute is Compute.float else mode.level)
        op = self.as_written(op, mode)
        row = self.rates.get(op.code, {})
        # A mode without rates of its own takes those of the nearest that has some.
        stand_in = "8" if mode.activations.bits == 8 else "32"
        rates = next((row[x] for x in (level, stand_in, "32") if x in row), self.rates[OTHER]["32"])
        return sum(x * rates.get(kind, 0) for kind, x in work_of(op).items()) / 1e3
