"""A plan: which grid each tensor has where it is made and where it is used."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.graph import Array, DType, Graph, Grid, Mode, Model, Operator, Range, Tensor
from pipeline.graph.arithmetic import activation_grid, fixed_grid, whole_grid
from pipeline.plan.ranges import Ranges
from pipeline.plan.scheme import Scheme
from pipeline.plan.weights import RoundedWeights
from pipeline.targets import Kernel


@dataclass(eq=False, slots=True)
class Value:
    """One form of a tensor: as it is made, after a conversion, or a constant for one use."""

    tensor: Tensor
    grid: Grid | None = None
    """None if the tensor keeps its type."""
    span: Range = (0.0, 0.0)
    converted_from: "Value | None" = None
    """What a QUANTIZE or DEQUANTIZE makes this value from."""
    grid_rule: Kernel | None = None
    """The kernel whose fixed or whole scale governs the grid at any width."""
    grid_is_fixed: bool = False
    """`grid_rule` overrides a grid that propagation brings."""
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
        return self.converted_from.origin if self.converted_from else self

    def take(self, grid: Grid | None) -> None:
        """Move to another grid, as far as this value's grid rule allows."""
        if grid and self.grid_rule and self.grid_is_fixed:
            grid = grid_by_rule(self.grid_rule, grid, self.span)
        self.grid, self.integers = grid, None


def grid_by_rule(grid_rule: Kernel | None, grid: Grid, span: Range) -> Grid:
    if grid_rule and grid.dtype.bits in grid_rule.fixed:
        return fixed_grid(grid_rule.fixed, grid.dtype)
    return whole_grid(grid, span) if grid_rule and grid_rule.whole else grid


@dataclass
class Plan:
    """Every decision that leads from a float model to one result, as plain data."""

    model: Model
    scheme: Scheme
    ranges: Ranges
    peaks: Mapping[Tensor, float]
    """The largest magnitude that each tensor has in float."""
    modes: dict[Operator, Mode] = field(default_factory=dict)
    kernels: dict[Operator, Kernel] = field(default_factory=dict)
    """The kernels of the operators that have integer activations."""
    made: dict[Tensor, Value] = field(default_factory=dict)
    uses: dict[Operator, list[Value | None]] = field(default_factory=dict)
    """By input. None for an absent one, and for weights and biases, which are in `weights`."""
    weights: dict[Operator, RoundedWeights] = field(default_factory=dict)
    results: dict[Graph, list[Value]] = field(default_factory=dict)
    """The values that each graph gives as its outputs."""

    def data(self, op: Operator) -> dict[int, Value]:
        """The inputs of an operator that have one grid for all their elements, by position."""
        affine = self.kernels[op].affine
        return {i: v for i, v in enumerate(self.uses[op]) if v and v.grid and i not in affine}

    def outputs(self, op: Operator) -> list[Value]:
        return [value for tensor in op.outputs if (value := self.made[tensor]).grid]

    def grid(self, span: Range, dtype: DType, grid_rule: Kernel | None = None) -> Grid:
        return grid_by_rule(
            grid_rule, activation_grid(span, dtype, relative=not self.scheme.one_compatible), span
        )
