"""Measures what one change to a float model does to its outputs.

The graph is cut into pieces, and the float values at the cuts are kept. A change then rebuilds
only the pieces that it touches, and runs nothing before them.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate, pairwise
from operator import or_

import numpy as np

from pipeline.analysis.liveness import Liveness, divisible
from pipeline.config.tuning import TUNING
from pipeline.engine.detections import Pair, matched
from pipeline.engine.measures import Meter, parts_for
from pipeline.engine.piecewise import in_pieces, is_large
from pipeline.engine.score import aligned
from pipeline.engine.session import Session
from pipeline.engine.simulation import lower
from pipeline.engine.work import run_work
from pipeline.formats.samples import Samples
from pipeline.formats.task import Task
from pipeline.graph import Array, Graph, Grid, Model, Operator, Tensor
from pipeline.util.progress import track
from pipeline.util.workers import each

Values = dict[Tensor, Array]
_ZERO = np.zeros(1)


@dataclass(frozen=True)
class Change:
    """A change to a float model: grids onto which to round tensors, and other constants."""

    rounding: Mapping[Tensor, Grid] = field(default_factory=dict)
    inputs: Mapping[Operator, Mapping[int, Tensor]] = field(default_factory=dict)
    """These constants replace some operators' inputs, by position."""

    def __or__(self, other: "Change") -> "Change":
        return Change({**self.rounding, **other.rounding}, {**self.inputs, **other.inputs})


class Probe:
    """Measures the output noise of changes to a float model, on the samples given to `load`."""

    def __init__(self, model: Model) -> None:
        self.model, self.graph, self._large = model, model.main, is_large(model)
        operators = self.graph.operators
        self.positions = {op: at for at, op in enumerate(operators)}
        self.live, self.task = Liveness(self.graph), Task()
        self.cuts = self._cuts()
        self._before = list(accumulate(map(run_work, operators), initial=0))
        self._pieces: list[tuple[Graph, Session]] = []
        self._values: list[Values] = []
        self._signal = np.empty(0)

    def _cuts(self) -> list[int]:
        """Place about sqrt(operators) cuts, each where few elements are alive."""
        count = len(self.graph.operators)
        if not divisible(self.graph):
            return [0, count]
        size = max(math.isqrt(count), 4)
        windows = (range(at, at + size) for at in range(size // 2, count - size, size))
        return [0, *(min(window, key=self.live.elements.__getitem__) for window in windows), count]

    def work(self, changes: Sequence[Change], samples: int) -> int:
        total = 0
        for first, last in map(self._span, changes):
            run = self._before[-1] - self._before[self.cuts[first]]
            total += samples * (run + TUNING.piece_work * (len(self.cuts) - last + 1))
            total += TUNING.build_work * (self.cuts[last] - self.cuts[first])
        return total

    def batched(self, changes: list[Change], work: float, count: int) -> tuple[list[Change], Array]:
        """Join neighbouring changes until `work` is enough, and count the changes in each batch."""
        size = int(self.work(changes, count) // work) + 1
        batches = [changes[at : at + size] for at in range(0, len(changes), size)]
        return [reduce(or_, batch) for batch in batches], np.array(list(map(len, batches)))

    def affordable(self, changes: Sequence[Change], work: float, fewest: int) -> int:
        """On how many samples the changes can be measured with this much work."""
        fixed = self.work(changes, 0)
        kept = 4 * sum(self.live.elements[cut] for cut in self.cuts)
        by_work = (work - fixed) / max(self.work(changes, 1) - fixed, 1)
        count = min(by_work, TUNING.probe_bytes / (kept + 1))
        return int(np.clip(count, fewest, TUNING.probe_samples))

    def load(self, samples: Samples) -> None:
        """Run the float model on the samples that all measurements will use."""
        self.task, self.parts = samples.task, parts_for(self.graph, samples.task)
        self._meter = Meter(self.parts)
        self._pieces = [self._piece(a, self.graph.operators[a:b]) for a, b in pairwise(self.cuts)]

        def run(sample: list[Array]) -> Values:
            return _run(dict(zip(self.graph.inputs, sample, strict=True)), self._pieces)

        self._values = list(each(run, samples))
        self._signal = np.sum([self._meter.signal(self._pairs(x, x)) for x in self._values], 0)

    def noises(self, changes: Sequence[Change], label: str) -> Array:
        """Return [change, part of the outputs]: the squared error over the squared float values."""
        errors = list(track(each(self._noise, changes), label, len(changes)))
        noises: Array = np.reshape(errors, (-1, len(self.parts))) / (self._signal + 1e-30)
        return np.minimum(noises, 1e3)

    def _noise(self, change: Change) -> Array:
        first, last = self._span(change)
        start = self.cuts[first]
        operators = list(self.graph.operators[start : self.cuts[last]])
        for op, inputs in change.inputs.items():
            operators[self.positions[op] - start] = op.with_inputs(inputs)
        pieces = [self._piece(start, operators, change.rounding), *self._pieces[last:]]
        errors = [self._meter.noise(self._pairs(x, _run(dict(x), pieces))) for x in self._values]
        return np.asarray(np.sum(errors, 0))

    def _span(self, change: Change) -> tuple[int, int]:
        """The first piece that a change touches, and the one after the last."""
        spots = [self.positions[op] for op in change.inputs]
        for tensor in change.rounding:
            made = self.live.made[tensor]
            spots += [made] if made >= 0 else [0, self.live.last.get(tensor, 0)]
        spots = [max(min(spot, self.cuts[-1] - 1), 0) for spot in spots or [0]]
        last = min(bisect_right(self.cuts, max(spots)), len(self.cuts) - 1)
        return min(bisect_right(self.cuts, min(spots)), last) - 1, last

    def _piece(
        self, start: int, operators: Sequence[Operator], grids: Mapping[Tensor, Grid] | None = None
    ) -> tuple[Graph, Session]:
        piece = self.live.piece(operators, start)
        # All pieces are kept, which together would hold the whole of a large model.
        session = self._large and in_pieces(lower(self.model.calling(piece), grids))
        return piece, session or Session.simulating(self.model, piece, grids)

    def _pairs(self, expected: Values, actual: Values) -> list[Pair]:
        pairs = [aligned(expected.get(t, _ZERO), actual.get(t, _ZERO)) for t in self.graph.outputs]
        return matched(self.task.rows, pairs)[0]


def _run(values: Values, pieces: Sequence[tuple[Graph, Session]]) -> Values:
    for piece, session in pieces:
        if piece.outputs:
            made = session.run([values[tensor] for tensor in piece.inputs])
            values |= zip(piece.outputs, made, strict=True)
    return values
