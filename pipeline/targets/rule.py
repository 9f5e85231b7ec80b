"""A row of an operator table: how one operator runs on integers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto

from pipeline.graph import Operator


class Tie(Flag):
    """How an operator passes a grid between its float inputs and its outputs."""

    NONE = 0
    FORWARD = auto()
    """The outputs take the input's grid."""
    BACKWARD = auto()
    """Constant inputs, and inputs that nothing else reads, take the output's grid."""
    BOTH = FORWARD | BACKWARD


@dataclass(frozen=True)
class Layer:
    """Where an operator with weights has its inputs, and the weights' output-channel axis."""

    source: int
    weights: int
    bias: int
    axis: int


LAYERS = {
    "CONV_2D": Layer(0, 1, 2, axis=0),
    "DEPTHWISE_CONV_2D": Layer(0, 1, 2, axis=3),
    "FULLY_CONNECTED": Layer(0, 1, 2, axis=0),
    "TRANSPOSE_CONV": Layer(2, 1, 3, axis=0),
}
NEED_BIAS = ("CONV_2D", "DEPTHWISE_CONV_2D")
"""LiteRT runs these only with a bias."""


@dataclass(frozen=True)
class Rule:
    """By default, every float input and output gets a per-tensor grid from its own range."""

    tie: Tie = Tie.NONE
    strict: bool = False
    """The kernel does not rescale, so inputs and outputs must have one grid."""
    fixed: Mapping[int, tuple[float, int]] = field(default_factory=dict)
    """By width in bits, the output's scale and zero point (at 8 bits, that of uint8)."""
    whole: bool = False
    """The output's scale is a whole number."""
    affine: tuple[int, ...] = ()
    """Constant inputs with one value for each channel, which are stored exactly."""
    wide: bool = True
    """There is a 16-bit kernel."""
    int4: tuple[int, ...] = ()
    """The activation widths under which the kernel takes 4-bit weights."""
    accepts: Callable[[Operator], bool] | None = None
    """Whether the integer kernel takes this operator's options and shapes."""
    accepts_wide: Callable[[Operator], bool] | None = None
    """What the 16-bit kernel asks beyond that."""
    finest: Callable[[Sequence[float], int], float] | None = None
    """The smallest output scale that the kernel can reach from these input scales and width."""
    finest_input: float = 0.0
    """The smallest input scale that the 16-bit kernel takes."""
    table: int | None = None
    """The input that, if constant, is an embedding table. It has 8 bits at any width."""
    by_row: bool = False
    """The kernel can give floats from a table with a scale for each row."""
    versions: tuple[int, int] = (1, 1)
    """The operator versions that brought the 8-bit and the 16-bit kernel."""

    def runs(self, op: Operator, bits: int) -> bool:
        """Whether there is a right kernel of this width for an operator that the row accepts."""
        return bits == 8 or (self.wide and (not self.accepts_wide or self.accepts_wide(op)))


def rows(codes: str, rule: Rule) -> dict[str, Rule]:
    """One rule for several operators."""
    return dict.fromkeys(codes.split(), rule)
