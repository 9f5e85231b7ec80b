"""The error of each layer of a quantized model, where its name is in the float model too."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.engine.score import decibels
from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Model, Tensor, Trait
from pipeline.graph.tensor import FLT_MAX
from pipeline.util.mapped import release
from pipeline.util.progress import track
from pipeline.util.workers import each


@dataclass(frozen=True)
class LayerError:
    """A layer's error, with that of the layers before it. Each array has an entry per sample."""

    tensor: Tensor
    """This is the float model's tensor."""
    quantized: Tensor
    signal: Array
    mse: Array
    tae: Array
    mpeir: Array

    @property
    def sqnr_db(self) -> float:
        return float(decibels(self.signal.sum(), self.mse.sum()))


def _named(model: Model) -> dict[str, Tensor]:
    """What the operators make, by unique name. A converted output stands for what was converted."""
    graph = model.main
    counts = Counter(tensor.name for tensor in graph.producer)
    named = {}
    for tensor, op in graph.producer.items():
        if counts[tensor.name] == 1 and (tensor.is_float or tensor.is_quantized):
            converted = op.has(Trait.CONVERTS) and op.operands[0] in graph.producer
            named[tensor.name] = op.operands[0] if converted else tensor
    return named


def matching_layers(model: Model, quantized: Model) -> list[tuple[Tensor, Tensor]]:
    theirs = _named(quantized)
    return [
        (tensor, theirs[name])
        for name, tensor in _named(model).items()
        if name in theirs and tensor.is_float and tensor.size == theirs[name].size
    ]


def layer_errors(model: Model, quantized: Model, samples: Samples) -> list[LayerError]:
    """Simulate the quantized model, and return its layers' errors in the float model's order."""
    pairs = matching_layers(model, quantized)
    if not pairs:
        return []
    sessions = [
        Session.simulating(side, replace(side.main, outputs=outputs))
        for side, outputs in zip((model, quantized), zip(*pairs, strict=True), strict=True)
    ]

    def compare(sample: Sequence[Array]) -> list[tuple[float, ...]]:
        return list(map(_figures, *(session.run(sample) for session in sessions)))

    # Another thread needs interpreters of its own, which take longer than a few samples.
    compared = (each if len(samples) > 4 else map)(compare, samples)
    figures = np.array(list(track(compared, "compare layers", len(samples))))
    return [LayerError(*pair, *figures[:, i].T) for i, pair in enumerate(pairs)]


def _figures(expected: Array, actual: Array) -> tuple[float, ...]:
    release()
    real, got = expected.reshape(-1), actual.reshape(-1)
    if real.size and not -FLT_MAX < real.min() <= real.max() < FLT_MAX:
        finite = np.abs(real) < FLT_MAX
        real, got = real[finite], got[finite]
    if not real.size:
        return 0.0, 0.0, 0.0, 0.0
    error = np.abs(got - real)
    power, noise = (float(np.einsum("i,i", x, x)) / real.size for x in (real, error))
    return power, noise, float(error.sum()), float(error.max() / (np.ptp(real) + 1e-6))
