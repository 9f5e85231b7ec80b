"""A kernel: how a target runs one operator in one mode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto

from pipeline.graph import Mode, Operator


class Tie(Flag):
    """How an operator passes a grid between its float inputs and its outputs."""

    NONE = 0
    FORWARD = auto()
    """The outputs take the input's grid."""
    BACKWARD = auto()
    """Constant inputs, and inputs that nothing else reads, take the output's grid."""
    BOTH = FORWARD | BACKWARD


@dataclass(frozen=True)
class Kernel:
    """A kernel states what it asks of its tensors. By default each has a grid of its own."""

    version: int = 1
    """The operator version that brought this kernel."""
    tie: Tie = Tie.NONE
    strict: bool = False
    """The kernel does not rescale, so inputs and outputs must have one grid."""
    fixed: Mapping[int, tuple[float, int]] = field(default_factory=dict)
    """By width in bits, the output's scale and zero point (at 8 bits, that of uint8)."""
    whole: bool = False
    """The output's scale is a whole number."""
    affine: tuple[int, ...] = ()
    """The constant inputs with one value for each channel, which are stored exactly."""
    accepts: Callable[[Operator], bool] | None = None
    """Tells whether the kernel computes an operator with these options and shapes rightly."""
    finest: Callable[[Sequence[float], int], float] | None = None
    """Gives the smallest output scale that the kernel can reach from input scales and a width."""
    finest_input: float = 0.0
    """The smallest input scale that the kernel takes."""
    needs_bias: bool = False
    """An operator without a bias must get one of zeros."""
    narrow_table: bool = False
    """A lookup's constant table has 8 bits, whatever the mode."""
    by_row: bool = False
    """A lookup can give floats from an 8-bit table with a scale for each row."""
    dequantizes: bool = False
    """The weights reach a float kernel through a DEQUANTIZE."""
    slow: bool = False
    """The runtime computes the operator faster in float, even with conversions around it."""
    symmetric: tuple[int, ...] = ()
    """The inputs that need the zero point 0."""
    least_ratio: float = 0.0
    """The kernel is slow if an input's scale is less than this share of the output's."""
    adjust: Callable[[Operator], Operator] | None = None
    """Makes the last changes to an operator once its tensors are quantized."""


KernelTable = Mapping[str, Mapping[Mode, Kernel]]
"""The kernels by operator and mode. The keys have the granularity `channel` and stand for both."""


def rows(codes: str, kernel: Kernel, *modes: Mode) -> dict[str, dict[Mode, Kernel]]:
    """The rows of a table in which some operators have one kernel in several modes."""
    return {code: dict.fromkeys(modes, kernel) for code in codes.split()}


def merged(*tables: KernelTable) -> KernelTable:
    """All the tables' kernels. Where two have one for an operator and a mode, the later wins."""
    whole: dict[str, dict[Mode, Kernel]] = {}
    for table in tables:
        for code, row in table.items():
            whole.setdefault(code, {}).update(row)
    return whole
