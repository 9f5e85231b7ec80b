"""Measures the signal, the noise and the decisions in one sample's outputs, by their kinds."""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.analysis.output_kinds import sigmoid
from pipeline.analysis.parts import output_parts
from pipeline.engine.detections import Pair
from pipeline.formats.task import Kind, Part, Task
from pipeline.graph import Array, Graph


def parts_for(graph: Graph, task: Task) -> list[Part]:
    return list(task.parts) or output_parts(graph)


def squared_sums(parts: Sequence[Part], pairs: Sequence[Pair]) -> list[tuple[float, ...]]:
    """The squared signal of each part, then its squared error, from values and their errors."""
    return list(
        zip(*(_sums(part, *map(part.of, pairs[part.output])) for part in parts), strict=True)
    )


def _sums(part: Part, real: Array, error: Array) -> tuple[float, float]:
    if part.probability_power is None:
        return np.square(real - part.offset).sum(), np.square(error).sum()
    # Many samples have no score near zero, so all take the mean signal.
    return part.probability_power * real.size, np.square(
        sigmoid(real + error) - sigmoid(real)
    ).sum()


def agreement(task: Task, graph: Graph, pairs: Sequence[Pair]) -> float:
    """The share of the decisions that are the same, or NaN if the outputs hold none.

    Raw scores decide by their sign, whole numbers by themselves, and others by their largest.
    """
    if scores := [part for part in task.parts if part.probability_power is not None]:
        sides = [list(map(part.of, pairs[part.output])) for part in scores]
        both = sum(np.sum((real > 0) & (real + error > 0)) for real, error in sides)
        either = sum(np.sum((real > 0) | (real + error > 0)) for real, error in sides)
        return float(both / either) if either else 1.0
    (real, error), kind = pairs[0], task.kinds.get(0, Kind.plain)
    if not real.size or kind is Kind.columns:
        return math.nan
    if not graph.outputs[0].is_float:
        return float(np.mean(error == 0))
    if real.shape[-1] > 1:
        return float(np.mean(real.argmax(-1) == (real + error).argmax(-1)))
    return float(np.mean((real > 0.5) == (real + error > 0.5))) if kind is Kind.plain else math.nan
