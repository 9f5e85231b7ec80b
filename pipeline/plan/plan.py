"""A plan: which grid each tensor has where it is made and where it is used."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.graph import Array, DType, Graph, Grid, Model, Operator, Range, Tensor
from pipeline.plan.arithmetic import activation_grid, fixed_grid, whole_grid
from pipeline.plan.ranges import Ranges
from pipeline.plan.scheme import Scheme
from pipeline.plan.weights import Fit
from pipeline.targets import Precision, Rule


@dataclass(eq=False, slots=True)
class Value:
    """One form of a tensor: as it is made, after a conversion, or a constant for one use."""

    tensor: Tensor
    grid: Grid | None = None
    """None if the tensor keeps its type."""
    span: Range = (0.0, 0.0)
    source: "Value | None" = None
    """What a QUANTIZE or DEQUANTIZE makes this value from."""
    kind: Rule | None = None
    """The rule, fixed or whole, that governs the grid at any width."""
    pinned: bool = False
    """`kind` overrides a grid that propagation brings."""
    readers: int = 0
    has_siblings: bool = False
    """Its operator has other outputs."""
    real: Array | None = None
    """A constant's values, within its bounds."""
    integers: Array | None = None
    """Those values on `grid`, unless propagation changed it."""

    @property
    def dtype(self) -> DType:
        return self.grid.dtype if self.grid else self.tensor.dtype

    @property
    def origin(self) -> "Value":
        """The value before any conversion."""
        return self.source.origin if self.source else self

    def take(self, grid: Grid | None) -> None:
        """Move to another grid, as far as this value's kind allows."""
        if grid and self.kind and self.pinned:
            grid = grid_by_kind(self.kind, grid, self.span)
        self.grid, self.integers = grid, None


def grid_by_kind(kind: Rule | None, grid: Grid, span: Range) -> Grid:
    if kind and grid.dtype.bits in kind.fixed:
        return fixed_grid(kind.fixed, grid.dtype)
    return whole_grid(grid, span) if kind and kind.whole else grid


@dataclass
class Plan:
    model: Model
    scheme: Scheme
    ranges: Ranges
    peaks: Mapping[Tensor, float]
    """The largest magnitude that each tensor has in float."""
    precisions: dict[Operator, Precision] = field(default_factory=dict)
    rules: dict[Operator, Rule] = field(default_factory=dict)
    """The operators that run on integers."""
    made: dict[Tensor, Value] = field(default_factory=dict)
    uses: dict[Operator, list[Value | None]] = field(default_factory=dict)
    """By input. None for an absent one, and for weights and biases, which are in `fits`."""
    fits: dict[Operator, Fit] = field(default_factory=dict)
    results: dict[Graph, list[Value]] = field(default_factory=dict)

    def data(self, op: Operator) -> dict[int, Value]:
        """The inputs of an operator that have one grid for all their elements, by position."""
        affine = self.rules[op].affine
        return {i: v for i, v in enumerate(self.uses[op]) if v and v.grid and i not in affine}

    def outputs(self, op: Operator) -> list[Value]:
        return [value for tensor in op.outputs if (value := self.made[tensor]).grid]

    def grid(self, span: Range, dtype: DType, kind: Rule | None = None) -> Grid:
        return grid_by_kind(kind, activation_grid(span, dtype, relative=self.scheme.guarded), span)
