"""Measures the signal, the noise and the decisions in one sample's outputs, by their kinds."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pipeline.analysis.output_kinds import sigmoid
from pipeline.analysis.parts import output_parts
from pipeline.engine.detections import Pair
from pipeline.formats.task import Kind, Part, Task
from pipeline.graph import Array, Graph


def parts_for(graph: Graph, task: Task) -> list[Part]:
    return list(task.parts) or output_parts(graph)


def _power(values: Array) -> float:
    flat = values.reshape(-1)
    return float(np.einsum("i,i", flat, flat))


class _Bundle:
    """The parts that pick elements from one output. A detector has dozens, summed in one go."""

    def __init__(self, parts: Mapping[int, Part]) -> None:
        masks = [np.asarray(part.mask) for part in parts.values()]
        sizes = list(map(np.count_nonzero, masks))
        self.positions, self.width = list(parts), masks[0].size
        self.elements = np.concatenate(list(map(np.flatnonzero, masks)))
        self.starts = np.cumsum([0, *sizes[:-1]])
        self.offsets = np.repeat([part.offset for part in parts.values()], sizes)

    def powers(self, values: Array, *, centred: bool) -> Array:
        picked = values.reshape(-1, self.width).take(self.elements, 1)
        if centred:
            picked -= self.offsets
        return np.asarray(np.add.reduceat(np.square(picked, out=picked), self.starts, 1).sum(0))


class Meter:
    """Sums the squared signal and the squared error of each part, from values and their errors."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        masked: dict[int, dict[int, Part]] = defaultdict(dict)
        for at, part in enumerate(parts):
            if part.mask is not None and part.mask.any() and part.probability_power is None:
                masked[part.output][at] = part
        self._bundles = {output: _Bundle(own) for output, own in masked.items()}

    def signal(self, pairs: Sequence[Pair]) -> Array:
        def alone(part: Part) -> float:
            real = part.of(pairs[part.output][0])
            if part.probability_power is None:
                return _power(real - part.offset)
            # Many samples have no score near zero, so all take the mean signal.
            return part.probability_power * real.size

        return self._sums([real for real, _ in pairs], alone, centred=True)

    def noise(self, pairs: Sequence[Pair]) -> Array:
        def alone(part: Part) -> float:
            real, error = map(part.of, pairs[part.output])
            plain = part.probability_power is None
            return _power(error if plain else sigmoid(real + error) - sigmoid(real))

        return self._sums([error for _, error in pairs], alone, centred=False)

    def _sums(self, sides: list[Array], alone: Callable[[Part], float], *, centred: bool) -> Array:
        sums: dict[int, float] = {}
        for output, bundle in self._bundles.items():
            if sides[output].size % bundle.width == 0:
                powers = bundle.powers(sides[output], centred=centred)
                sums |= zip(bundle.positions, powers.tolist(), strict=True)
        return np.array([sums[at] if at in sums else alone(x) for at, x in enumerate(self.parts)])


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
