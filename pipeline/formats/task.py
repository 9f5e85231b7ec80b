"""What a model's outputs carry, which decides how their error is measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import auto
from functools import cached_property

import numpy as np

from pipeline.graph import Array, Tensor
from pipeline.util.choice import Choice


class Kind(Choice):
    """The kinds of output. docs/outputs.md says how each is recognized."""

    plain = auto()
    """The signal is the values as they are."""
    values = auto()
    """The signal is the variation about the mean."""
    columns = auto()
    """Each column is a quantity of its own, with its own mean."""
    scores = auto()
    """Raw scores. Beside their variation, the probabilities that they stand for are measured."""
    detections = auto()
    """Sorted rows, each of which is compared with the nearest row of the result."""


@dataclass(frozen=True)
class Part:
    """A share of a model's output that is scored alone, such as a detector's boxes."""

    name: str
    output: int
    tensor: Tensor
    """The tensor that was joined into the output, or else the output."""
    mask: Array | None = None
    """Which elements of the flattened output belong to the part; None for all."""
    offset: float = 0.0
    """The mean, if that is no signal."""
    probability_power: float | None = None
    """If the part is measured after a sigmoid, the mean square that this gives on all samples."""

    @cached_property
    def _elements(self) -> Array:
        return np.flatnonzero(np.asarray(self.mask))

    def of(self, values: Array) -> Array:
        """This part of an output. The mask repeats over a larger batch."""
        if self.mask is None or values.size % self.mask.size:
            return values
        return values.reshape(-1, self.mask.size).take(self._elements, 1)


@dataclass(frozen=True)
class Task:
    """How to judge one model. The empty task takes each output as it is."""

    kinds: Mapping[int, Kind] = field(default_factory=dict)
    parts: Sequence[Part] = ()
    rows: Mapping[int, int] = field(default_factory=dict)
    """For each output that holds sorted detections, their number."""
    state: Mapping[int, int] = field(default_factory=dict)
    """For each output that callers feed back, the input that takes it."""
