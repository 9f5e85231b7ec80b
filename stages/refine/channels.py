"""The lowest and highest value of each channel, which is an index of the last axis."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Graph, Model, Tensor
from pipeline.graph.builder import Builder
from pipeline.util.progress import track


@dataclass(frozen=True)
class Channels:
    """The measured range of each channel, by tensor."""

    extremes: dict[Tensor, Array]
    """[minimum and maximum, channel], with zero between them."""
    usual: dict[Tensor, Array]
    """How far below and above zero a sample usually reaches, in the same shape."""

    def sides(self, tensor: Tensor) -> Array:
        """Estimate each channel's reach on new samples. A silent one gets the median."""
        weight = TUNING.extreme_weight
        sides: Array = np.abs(self.extremes[tensor]) ** weight * self.usual[tensor] ** (1 - weight)
        awake = sides.any(0)
        sides[:, ~awake] = np.median(sides[:, awake], 1, keepdims=True) if awake.any() else 1
        return sides

    def floored(self, tensors: Iterable[Tensor]) -> "Channels":
        """Count most of these tensors' channels as equal: a quiet one may wake on a new sample."""
        chosen, tables = [t for t in tensors if t in self.usual], []
        for table in (self.extremes, self.usual):
            tables.append(dict(table))
            for tensor in chosen:
                sizes = np.abs(table[tensor])
                floors = np.quantile(sizes, TUNING.smoothed_quantile, axis=1, keepdims=True)
                tables[-1][tensor] = np.copysign(np.maximum(sizes, floors), table[tensor])
        return Channels(*tables)


def with_channels(graph: Graph) -> list[Tensor]:
    return [
        tensor
        for tensor in graph.producer
        if tensor.is_float and len(tensor.shape) > 1 and tensor.size
        if (tensor.shape_signature or tensor.shape)[-1] > 1
    ]


def measure_channels(model: Model, samples: Samples, tensors: Iterable[Tensor]) -> Array:
    """Measure [figure, low or high, channel] for the tensors side by side.

    The figures are the extreme, the usual reach, and the factor by which they may be too low.
    """
    graph, b = model.main, Builder()
    ends: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in tensors}
    for op in graph.operators:
        b.operators.append(op)
        for tensor in op.outputs:
            if tensor in ends:
                axes = range(len(tensor.shape) - 1)
                ends[tensor] = [b.reduce(c, tensor, axes) for c in ("REDUCE_MIN", "REDUCE_MAX")]
    outputs = tuple(b.concatenate(side, 0) for side in zip(*ends.values(), strict=True))
    session = Session.simulating(model, Graph(graph.inputs, outputs, tuple(b.operators)))
    extremes, powers, awake = np.zeros((3, 2, outputs[0].size))
    runs = session.run_all(samples, lambda _, made: made)
    for low, high in track(runs, "measure channels", len(samples)):
        sides = np.maximum([-low, high], 0, dtype=np.float64)
        np.maximum(extremes, sides, out=extremes)
        powers += np.square(np.square(sides))
        awake += sides.any(0)
    doubt = 1 + TUNING.rare_channel_doubt * (1 - awake / len(samples)) / np.maximum(awake, 1) ** 2
    return np.array([extremes * [[-1], [1]], (powers / len(samples)) ** 0.25, doubt])


def by_tensor(tensors: list[Tensor], joined: Array) -> Channels:
    starts = np.cumsum([tensor.shape[-1] for tensor in tensors])[:-1]
    pieces = zip(tensors, np.split(joined, starts, axis=2), strict=True)
    finite = {tensor: _lifted(*ends) for tensor, ends in pieces if np.abs(ends).max() < 1e30}
    return Channels(*({tensor: ends[i] for tensor, ends in finite.items()} for i in (0, 1)))


def _lifted(extremes: Array, usual: Array, doubt: Array) -> tuple[Array, Array]:
    """Raise the channels that few samples woke towards the median, as others may go far higher."""
    reach = np.abs(extremes).sum(0)
    lift = np.clip(np.median(reach) / (reach + 1e-60), 1, doubt)
    return extremes * lift, usual * lift
