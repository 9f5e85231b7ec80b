"""Runs a model piece by piece over a set of samples, so that operators can change on the way."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pipeline.analysis.liveness import Liveness
from pipeline.config.tuning import TUNING
from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Model, Operator, Tensor
from pipeline.util.workers import each


def affordable(model: Model, samples: Samples) -> Samples:
    """As many of the samples as can be held at most of the model's cuts."""
    elements = np.percentile(Liveness(model.main).elements, TUNING.held_percentile)
    count = TUNING.held_bytes / (4 * elements + 1)
    return samples.spread(int(np.clip(count, TUNING.min_round_samples, TUNING.max_round_samples)))


class Layerwise:
    """Walks a model once, holding every sample's live activations at its latest cut."""

    def __init__(self, model: Model, samples: Samples) -> None:
        self.model, self.samples, self.live = model, samples, Liveness(model.main)
        self.operators = list(model.main.operators)
        self.positions = {op: at for at, op in enumerate(self.operators)}
        self.cut = self.replays = 0
        self.held: list[dict[Tensor, Array]] = [{} for _ in range(len(samples))]

    def exchange(self, op: Operator, new: Operator) -> None:
        """Run `new` in the place of an operator that has not been passed yet."""
        self.operators[self.positions[op]] = new

    def before(
        self, op: Operator, tensor: Tensor, reduce: Callable[[int, Array], Array]
    ) -> list[Array]:
        """Return `reduce(index, values)` of an input of `op` by sample. Ask in running order."""
        stop, live = self.positions[op], self.live
        piece = live.piece(self.operators[self.cut : stop], self.cut)
        self.replays += 1
        small = 4 * live.elements[stop] * len(self.samples) <= TUNING.held_bytes
        advance = small or self.replays > TUNING.max_replays
        if not advance:
            piece = replace(piece, outputs=tuple(t for t in piece.outputs if t is tensor))
        session = Session.simulating(self.model, piece) if piece.outputs else None
        inputs = self.model.main.inputs
        reads_sample = any(live.made[t] < 0 for t in (*piece.inputs, tensor))

        def step(index: int) -> Array:
            values = dict(self.held[index])
            if reads_sample:
                values |= zip(inputs, self.samples[index], strict=True)
            if session:
                made = session.run([values[t] for t in piece.inputs])
                values |= zip(piece.outputs, made, strict=True)
            if advance:
                kept = (t for t in values if live.made[t] >= 0 and live.alive(t, stop))
                self.held[index] = {t: values[t] for t in kept}
            return reduce(index, values[tensor])

        reduced = list(each(step, range(len(self.samples))))
        if advance:
            self.cut, self.replays = stop, 0
        return reduced
