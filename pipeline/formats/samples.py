"""Defines samples that are read when they are needed, from any thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import overload

import numpy as np

from pipeline.formats.task import Task
from pipeline.graph import Array

Sample = list[Array]
"""A sample has one array for each input of the model, in its order, type and full shape."""


@dataclass(frozen=True, eq=False)
class Samples(Sequence[Sample]):
    """This selection from a data set reads each sample only when it is indexed."""

    read: Callable[[int], Sample]
    indices: Sequence[int]
    """These are the samples' positions in their data set."""
    all_labels: Array | Sequence[Array] | None = None
    task: Task = field(default_factory=Task)
    """How the model's outputs on these samples are judged."""
    outputs: dict[object, dict[int, list[Array]]] = field(default_factory=dict, repr=False)
    """By model and position, the float outputs that `engine.reference` has kept."""

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> Sample: ...
    @overload
    def __getitem__(self, index: slice) -> "Samples": ...
    def __getitem__(self, index: int | slice) -> "Sample | Samples":
        if isinstance(index, slice):
            return replace(self, indices=self.indices[index])
        return self.read(self.indices[index])

    def label(self, index: int) -> Array | None:
        return None if self.all_labels is None else np.asarray(self.all_labels[self.indices[index]])

    def picked(self, positions: Sequence[int]) -> "Samples":
        return replace(self, indices=[self.indices[at] for at in positions])

    def spread(self, most: int) -> "Samples":
        """Pick at most this many, evenly spaced, as a data set is often sorted by class."""
        count = min(most, len(self))
        return self.picked([i * len(self) // count for i in range(count)])


@dataclass(frozen=True)
class Data:
    """These are a run's samples. A model that holds its ranges may come without any."""

    calibration: Samples | None = None
    validation: Samples | None = None
    """Nothing is fitted to these samples."""
    distinct: int | None = None
    """How many different samples the user gave. None for noise, and under ONE's rules."""

    @property
    def scoring(self) -> Samples | None:
        return self.validation or self.calibration
