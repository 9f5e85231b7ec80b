"""Modes: how a layer stores its activations and weights, and how it computes."""

from enum import Enum, auto
from typing import NamedTuple

from pipeline.graph.tensor import DType
from pipeline.util.choice import Choice

Level = int | str
"""The name of a mode in `solver.levels`, such as 8 or "dynamic8". Levels have no order."""


class Granularity(Choice):
    """Whether weights have one scale, one for each output channel, or one for each block.

    A block is a run of that many weights along a row. The first two names are ONE's.
    """

    layer = auto()
    channel = auto()
    block32 = auto()
    block64 = auto()
    block128 = auto()
    block256 = auto()

    @property
    def block(self) -> int:
        """The number of weights in a block, or 0."""
        return int(self.name[5:]) if self.name.startswith("block") else 0


BLOCKS = tuple(granularity for granularity in Granularity if granularity.block)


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
    split: bool = False
    """Whether the file holds the weights as two int8 terms, for kernels that take no wider."""

    @property
    def is_integer(self) -> bool:
        return self.compute is Compute.integer

    @property
    def block(self) -> int:
        return self.granularity.block

    @property
    def row(self) -> "Mode":
        """The key of this mode in a kernel table, where `channel` stands for `layer` too."""
        return self if self.block else self._replace(granularity=Granularity.channel)

    @property
    def encoding(self) -> Encoding:
        return self.weights, self.granularity

    @property
    def level(self) -> Level:
        if self.weights is DType.uint4:
            return "w4a16"
        if self.split:
            return "w16a16"
        if self.is_integer:
            return 4 if self.bits == (8, 4) else self.activations.bits
        kind = "dynamic" if self.compute is Compute.dynamic else "weights"
        blocks = f"_b{self.block}" if self.block else ""
        return 32 if self == FLOAT else f"{kind}{self.weights.bits}{blocks}"

    @property
    def bits(self) -> tuple[int, int]:
        """The widths in bits of the activations and of the weights."""
        return self.activations.bits, self.weights.bits

    @property
    def stored_bits(self) -> float:
        """The bits that a weight takes in the file, with its share of a block's float16 scale."""
        return self.weights.bits + (16 / self.block if self.block else 0)

    def __str__(self) -> str:
        if isinstance(self.level, str):
            return self.level
        return str(self.activations) + f"/{self.weights}" * (self.weights is not self.activations)


def weights_only(weights: DType, compute: Compute = Compute.float) -> Mode:
    """The mode with float activations over weights of this type."""
    return Mode(DType.float32, weights, compute=compute)


def in_blocks(weights: DType, block: int) -> Mode:
    """The dynamic-range mode whose blocks are the largest that divide `block`, or else of 32."""
    sizes = [BLOCKS[0], *(size for size in BLOCKS if block % size.block == 0)]
    return Mode(DType.float32, weights, sizes[-1], Compute.dynamic)


FLOAT = weights_only(DType.float32)
UINT8 = Mode(DType.uint8, DType.uint8)
Q4_0, Q8_0 = in_blocks(DType.int4, 32), in_blocks(DType.int8, 32)
_SPELLINGS: dict[str, Level] = {
    "int4": 4,
    "w4": 4,
    "int8": 8,
    "uint8": 8,
    "int16": 16,
    "float": 32,
    "float32": 32,
}
_SPELLINGS |= {"q4_0": Q4_0.level, "q8_0": Q8_0.level}


def level_named(name: object) -> Level:
    """The level that a user's spelling stands for. It may be one that no target has."""
    text = str(name).strip().lower()
    return int(text) if text.isdecimal() else _SPELLINGS.get(text, text)
