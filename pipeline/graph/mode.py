"""Modes: how a layer stores its activations and weights, and how it computes."""

from enum import Enum, auto
from typing import NamedTuple

from pipeline.graph.tensor import DType
from pipeline.util.choice import Choice

Level = int | str
"""The name of a mode in `solver.levels`, such as 8 or "dynamic8". Levels have no order."""


class Granularity(Choice):
    """Whether weights have one scale, or one for each output channel. The names are ONE's."""

    layer = auto()
    channel = auto()


class Compute(Enum):
    """The arithmetic of a kernel."""

    integer = auto()
    """Activations are integers on grids that calibration chose."""
    dynamic = auto()
    """Activations are float. The kernel rounds its input to 8 bits on each run."""
    float = auto()
    """The arithmetic is float, whatever type the weights are stored in."""


Encoding = tuple[DType, Granularity]
"""How weights are stored. Modes with the same encoding share one rounding."""


class Mode(NamedTuple):
    """A mode gives the types of a layer's activations and weights, and its arithmetic."""

    activations: DType
    weights: DType
    granularity: Granularity = Granularity.channel
    compute: Compute = Compute.integer

    @property
    def is_integer(self) -> bool:
        return self.compute is Compute.integer

    @property
    def encoding(self) -> Encoding:
        return self.weights, self.granularity

    @property
    def level(self) -> Level:
        if self.weights is DType.uint4:
            return "w4a16"
        if self.is_integer:
            return 4 if self.bits == (8, 4) else self.activations.bits
        kind = "dynamic" if self.compute is Compute.dynamic else "weights"
        return 32 if self == FLOAT else f"{kind}{self.weights.bits}"

    @property
    def bits(self) -> tuple[int, int]:
        """The widths in bits of the activations and of the weights."""
        return self.activations.bits, self.weights.bits

    def __str__(self) -> str:
        if isinstance(self.level, str):
            return self.level
        return str(self.activations) + f"/{self.weights}" * (self.weights is not self.activations)


def weights_only(weights: DType, compute: Compute = Compute.float) -> Mode:
    """The mode with float activations over weights of this type."""
    return Mode(DType.float32, weights, compute=compute)


FLOAT = weights_only(DType.float32)
_SPELLINGS = {"int4": 4, "w4": 4, "int8": 8, "uint8": 8, "int16": 16, "float": 32, "float32": 32}


def level_named(name: object) -> Level:
    """The level that a user's spelling stands for. It may be one that no target has."""
    text = str(name).strip().lower()
    return int(text) if text.isdecimal() else _SPELLINGS.get(text, text)
