"""Works out what the report says of each operator and tensor of the written model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from pipeline.graph import DType, Grid, Model, Operator, Range, Tensor, Trait

_TONES = {4: "int4", 8: "int8", 16: "int16"}


@dataclass
class OperatorRow:
    """The report shows this of one operator of the written model."""

    index: int
    """This is the operator's position in the model."""
    code: str
    name: str
    mode: str
    tone: str
    """This CSS class stands for the operator's mode."""
    sqnr_db: float | None = None
    loss_db: float | None = None
    """The SQNR is this many dB under that of the operator's worst input."""
    shares: Mapping[str, float] = field(default_factory=dict)
    """These shares of the output's noise come from its `activation` and its `weights`."""

    @property
    def share(self) -> float:
        return sum(self.shares.values())

    @property
    def added(self) -> float:
        """Return the noise that the operator adds to its input's, as a share of the signal."""
        if self.sqnr_db is None:
            return 0.0
        inherited = 0.0 if self.loss_db is None else 10 ** (-self.loss_db / 10)
        return max(0.0, 10 ** (-self.sqnr_db / 10) * (1 - inherited))

    @property
    def cells(self) -> list[str]:
        """Format the SQNR, the loss and the share, each blank unless measured."""
        decibels = ("" if x is None else f"{x:z.1f}" for x in (self.sqnr_db, self.loss_db))
        return [*decibels, f"{self.share:.1%}" if self.shares else ""]


def tone_of(tensor: Tensor) -> str:
    if tensor.is_quantized:
        return _TONES.get(tensor.dtype.bits, "other")
    return "float" if tensor.dtype.numpy.kind == "f" else "other"


def _mode_and_tone(op: Operator) -> tuple[str, str]:
    """Return an operator's mode and tone as the file has them, whichever algorithm made it."""
    tensors = [*op.outputs, *op.operands]
    if not tensors:
        return "", "other"
    if op.has(Trait.CONVERTS):
        return f"{op.operands[0].dtype} → {op.outputs[0].dtype}", "conversion"
    data = next((t for t in tensors if tone_of(t) != "other"), tensors[0])
    weights = op.weights if op.layout else None
    if weights is None or weights.dtype is data.dtype:
        return str(data.dtype), tone_of(data)
    tone = "int4" if weights.dtype in (DType.int4, DType.uint4) else tone_of(data)
    blocks = f" in blocks of {weights.block}" if weights.block else ""
    return f"{data.dtype}, {weights.dtype} weights{blocks}", tone


def operator_rows(
    model: Model, sqnr_db: Mapping[Tensor, float], sensitivity: Mapping[str, Mapping[str, float]]
) -> dict[Operator, OperatorRow]:
    rows, known, unclaimed = {}, dict(sqnr_db), dict(sensitivity)
    for index, op in enumerate(model.operators):
        converts = op.has(Trait.CONVERTS)
        name = op.name if converts else op.layer or op.name
        row = rows[op] = OperatorRow(index, op.label, name, *_mode_and_tone(op))
        before = min((known[t] for t in op.operands if t in known), default=None)
        row.sqnr_db = min((sqnr_db[t] for t in op.outputs if t in sqnr_db), default=None)
        if before is not None and row.sqnr_db is not None:
            row.loss_db = before - row.sqnr_db
        elif before is not None:
            known |= dict.fromkeys(op.outputs, before)
        if not converts:
            row.shares = unclaimed.pop(op.layer, {})
    return rows


def harm(row: OperatorRow) -> tuple[float, float]:
    """Rank by the share of the output's noise where that was measured, else by the noise added."""
    return row.share, row.added


@dataclass(frozen=True)
class Span:
    """A span sets a tensor's calibrated range beside its grid."""

    name: str
    row: OperatorRow
    observed: Range
    grid: Grid

    @property
    def on_grid(self) -> Range:
        """Rescale the range so that the grid runs from 0 to 1."""
        low, high = self.grid.span
        return (self.observed[0] - low) / (high - low), (self.observed[1] - low) / (high - low)

    @property
    def _covered(self) -> float:
        """Measure the range's width within the grid, and the half step beyond that is rounded."""
        (low, high), half = self.grid.span, float(self.grid.scale[0]) / 2
        return max(0.0, min(high + half, self.observed[1]) - max(low - half, self.observed[0]))

    @property
    def clipped(self) -> float:
        """Return the share of the range that lies outside the grid."""
        width = self.observed[1] - self.observed[0]
        return 1 - self._covered / width if width else 0.0

    @property
    def levels(self) -> int:
        """Count the grid's levels that the range reaches."""
        return min(round(self._covered / float(self.grid.scale[0])) + 1, 2**self.grid.dtype.bits)


def spans_of(pairs: Iterable[tuple[Tensor, Range, OperatorRow]]) -> list[Span]:
    return [
        Span(tensor.name, row, observed, tensor.grid)
        for tensor, observed, row in pairs
        if tensor.grid and len(tensor.grid.scale) == 1 and 0 < tensor.grid.scale[0] < math.inf
    ]


def worst_spans(spans: Sequence[Span], most: int) -> list[Span]:
    """Pick the most clipped spans for up to half of the places, then the most harmful ones."""
    clipped = sorted((s for s in spans if s.clipped > 0.01), key=lambda s: -s.clipped)[: most // 2]
    ranked = sorted(spans, key=lambda s: (harm(s.row), -s.levels), reverse=True)
    kept = [*clipped, *(span for span in ranked[:most] if span not in clipped)][:most]
    return sorted(kept, key=lambda s: (harm(s.row), s.clipped), reverse=True)
