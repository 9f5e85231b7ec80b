"""The lowest and highest value of each float tensor, in each run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.engine.session import Session
from pipeline.engine.workers import each
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Graph, Model, Operator, Tensor
from pipeline.graph.builder import Builder
from pipeline.plan.weights import FLT_MAX
from pipeline.progress import track

# Operators that make NaN out of finite values. XNNPACK's reductions do not say when they meet one.
_PARTIAL = ("SQRT", "RSQRT", "LOG", "DIV", "POW", "FLOOR_DIV", "FLOOR_MOD")
# A SOFTMAX row whose maximum is below this is wholly masked.
_MASKED = -1e3

LOW, HIGH, BELOW, ABOVE, FLOOR = range(5)
"""The columns of a record: the finite extremes, whether there was an infinity below or above,
and the lowest maximum of a row. NaN stands for no value."""


def extremes(model: Model, samples: Samples) -> dict[Tensor, Array]:
    """A record for each time that each tensor was made. Branches never taken have none."""
    graph = model.main
    tensors = [tensor for tensor in graph.activations if tensor.is_float]
    found: dict[Tensor, Array] = {}
    if tensors and not any(op.subgraphs for op in graph.operators):
        found = _inside(model, tensors, samples)
    if len(found) < len(tensors) or len(model.graphs) > len(model.entries):
        observer = _Observer(model, skip=set(found))
        records: dict[Tensor, list[Array]] = defaultdict(list)
        for seen in track(each(observer.sample, samples), "calibrate", len(samples)):
            for tensor, record in seen:
                records[tensor].append(record)
        found |= {tensor: np.stack(rows) for tensor, rows in records.items()}
    return found


def _logits(graph: Graph) -> dict[Tensor, None]:
    inputs = (op.sources[0] for op in graph.operators if op.code == "SOFTMAX")
    return dict.fromkeys(t for t in inputs if t.is_float and t.shape and not t.is_constant)


def _floor(row_maxima: Array) -> float:
    kept = row_maxima[row_maxima > _MASKED]
    return float(kept.min()) if kept.size else np.nan


def _inside(model: Model, tensors: list[Tensor], samples: Samples) -> dict[Tensor, Array]:
    """Let XNNPACK reduce each tensor while it is in cache. Leaves out those that are not finite."""
    graph, b = model.main, Builder()
    ends: dict[Tensor, list[Tensor]] = {}
    logits, rows = _logits(graph), {}

    def watch(made: Iterable[Tensor]) -> None:
        for tensor in made:
            if tensor.is_float:
                source = tensor if tensor.shape else b.reshape(tensor, [-1])
                axes = range(len(source.shape))
                ends[tensor] = [b.reduce(c, source, axes) for c in ("REDUCE_MIN", "REDUCE_MAX")]
            if tensor in logits:
                rows[tensor] = b.reduce("REDUCE_MAX", tensor, [len(tensor.shape) - 1])

    watch(graph.inputs)
    for op in graph.operators:
        b.operators.append(op)
        watch(op.outputs)
    flat = [end for tensor in tensors for end in ends[tensor]]
    packed = b.add("PACK", flat, [len(flat)], "PackOptions", valuesCount=len(flat))
    risky = [op.outputs[0] for op in graph.operators if op.code in _PARTIAL]
    outputs = packed, *rows.values(), *risky
    session = Session.simulating(model, Graph(graph.inputs, outputs, tuple(b.operators)))

    def run(sample: Sequence[Array]) -> tuple[Array, list[float], bool]:
        first, *rest = session.run(sample)
        has_nan = any(np.isnan(values).any() for values in rest[len(rows) :])
        return first, list(map(_floor, rest[: len(rows)])), has_nan

    pairs, floors, nans = zip(*track(each(run, samples), "calibrate", len(samples)), strict=True)
    if any(nans):
        return {}
    records = np.zeros((len(tensors), len(samples), 5), np.float32)
    records[..., :2] = np.reshape(pairs, (len(samples), -1, 2)).swapaxes(0, 1)
    records[..., FLOOR] = np.nan
    found = dict(zip(tensors, records, strict=True))
    for tensor, column in zip(rows, zip(*floors, strict=True), strict=True):
        found[tensor][:, FLOOR] = column
    finite = np.abs(records[..., :2]).max((1, 2)) < FLT_MAX
    return {tensor: found[tensor] for tensor, ok in zip(tensors, finite, strict=True) if ok}


def record_of(values: Array, *, logits: bool = False) -> Array:
    finite = values[np.abs(values) < FLT_MAX]
    ends = (finite.min(), finite.max()) if finite.size else (np.nan, np.nan)
    floor = _floor(np.asarray(values.max(-1))) if logits and values.size else np.nan
    return np.array([*ends, (values <= -FLT_MAX).any(), (values >= FLT_MAX).any(), floor], "f4")


@dataclass
class _Watched:
    session: Session
    fetched: list[Tensor]
    recorded: list[Tensor]
    logits: dict[Tensor, None]


class _Observer:
    """Looks at whole tensors, and follows IF and WHILE into their graphs."""

    def __init__(self, model: Model, skip: set[Tensor]) -> None:
        self.model, self.watched = model, {}
        called = {model.graphs[i] for op in model.operators for i in op.subgraphs}
        for graph in (model.main, *called):
            recorded = [t for t in graph.activations if t.is_float and t not in skip]
            passed = [t for op in graph.operators if op.subgraphs for t in op.sources]
            fetched = list(dict.fromkeys((*graph.outputs, *recorded, *passed)))
            session = Session.simulating(model, replace(graph, outputs=tuple(fetched)))
            self.watched[graph] = _Watched(session, fetched, recorded, _logits(graph))

    def sample(self, inputs: Sequence[Array]) -> list[tuple[Tensor, Array]]:
        seen: list[tuple[Tensor, Array]] = []
        self.run(self.model.main, inputs, seen)
        return seen

    def run(
        self, graph: Graph, inputs: Sequence[Array], seen: list[tuple[Tensor, Array]]
    ) -> list[Array]:
        watched = self.watched[graph]
        values = dict(zip(watched.fetched, watched.session.run(inputs), strict=True))
        seen += [(t, record_of(values[t], logits=t in watched.logits)) for t in watched.recorded]
        for op in graph.operators:
            if op.code in ("IF", "WHILE"):
                self.follow(op, [values[tensor] for tensor in op.sources], seen)
        return [values[tensor] for tensor in graph.outputs]

    def follow(self, op: Operator, inputs: list[Array], seen: list[tuple[Tensor, Array]]) -> None:
        def called(role: str) -> Graph:
            return self.model.graphs[int(op.option(f"{role}SubgraphIndex"))]

        if op.code == "IF":
            self.run(called("then" if inputs[0].all() else "else"), inputs[1:], seen)
            return
        while self.run(called("cond"), inputs, seen)[0].all():
            inputs = self.run(called("body"), inputs, seen)
