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
    """A value is one form of a tensor: as made, as converted, or a constant for one use."""

    tensor: Tensor
    grid: Grid | None = None
    """The grid is None if the tensor keeps its type."""
    span: Range = (0.0, 0.0)
    converted_from: "Value | None" = None
    """What a QUANTIZE or DEQUANTIZE makes this value from."""
    grid_kernel: Kernel | None = None
    """The kernel whose fixed or whole scale governs the grid at any width."""
    grid_is_fixed: bool = False
    """Whether `grid_kernel` also overrides a grid that propagation brings."""
    readers: int = 0
    has_siblings: bool = False
    """Whether its operator has other outputs."""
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
        """Move to another grid, as far as the kernel that governs this value allows."""
        if grid and self.grid_kernel and self.grid_is_fixed:
            grid = constrained_grid(self.grid_kernel, grid, self.span)
        self.grid, self.integers = grid, None


def constrained_grid(grid_kernel: Kernel | None, grid: Grid, span: Range) -> Grid:
    if grid_kernel and grid.dtype.bits in grid_kernel.fixed:
        return fixed_grid(grid_kernel.fixed, grid.dtype)
    return whole_grid(grid, span) if grid_kernel and grid_kernel.whole else grid


@dataclass
class Plan:
    """A plan holds every decision that leads from a float model to one result, as plain data."""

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
    """The value at each input. It is None for an absent one, and for those in `weights`."""
    weights: dict[Operator, RoundedWeights] = field(default_factory=dict)
    matrices: dict[Operator, dict[int, Tensor]] = field(default_factory=dict)
    """By position, the rounded tables and weights of other operators with float activations."""
    results: dict[Graph, list[Value]] = field(default_factory=dict)
    """The values that each graph gives as its outputs."""

    def data(self, op: Operator) -> dict[int, Value]:
        """The inputs of an operator that have one grid for all their elements, by position."""
        affine = self.kernels[op].affine
        return {i: v for i, v in enumerate(self.uses[op]) if v and v.grid and i not in affine}

    def outputs(self, op: Operator) -> list[Value]:
        return [value for tensor in op.outputs if (value := self.made[tensor]).grid]

    def grid(self, span: Range, dtype: DType, grid_kernel: Kernel | None = None) -> Grid:
        own = activation_grid(span, dtype, relative=not self.scheme.one_compatible)
        return constrained_grid(grid_kernel, own, span)
