"""The lowest and highest value of each float tensor, in each run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress

import numpy as np

from pipeline.analysis.control_flow import called, has_variables, is_stateful
from pipeline.analysis.range_clamping import picks_in_rows
from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.graph import Array, DType, Graph, Model, Operator, Tensor, Trait
from pipeline.graph.builder import Builder
from pipeline.graph.tensor import FLT_MAX
from pipeline.util.progress import track
from pipeline.util.workers import each

# A SOFTMAX row whose maximum is below this is wholly masked.
_MASKED = -1e3

LOW, HIGH, BELOW, ABOVE, ROW_MAXIMUM = range(5)
"""The columns of a record: the finite extremes, whether there was an infinity below or above,
and the lowest maximum of a row. NaN stands for no value."""


def extremes(model: Model, samples: Samples) -> dict[Tensor, Array]:
    """Record each tensor's extremes each time that it is made. Branches never taken have none."""
    graph = model.main
    tensors = [tensor for tensor in graph.activations if tensor.is_float]
    by_tensor: dict[Tensor, Array] = {}
    stateful = is_stateful(model)
    if tensors and not stateful and not any(op.subgraphs for op in graph.operators):
        by_tensor = _inside(model, tensors, samples)
    if len(by_tensor) < len(tensors) or len(model.graphs) > len(model.entries):
        runs = each(_Observer(model, skip=set(by_tensor)).sample, samples)
        if stateful:
            # Users may reset the state before each sample, or carry it from one to the next.
            runs = chain(runs, map(_Observer(model, skip=set(), resume=True).sample, samples))
        records: dict[Tensor, list[Array]] = defaultdict(list)
        for seen in track(runs, "calibrate", len(samples) * (1 + stateful)):
            for tensor, record in seen:
                records[tensor].append(record)
        by_tensor |= {tensor: np.stack(rows) for tensor, rows in records.items()}
    return by_tensor


def _logits(graph: Graph) -> dict[Tensor, None]:
    """The tensors in which only the values near each row's maximum matter."""
    inputs = (op.operands[0] for op in graph.operators if op.code == "SOFTMAX" or picks_in_rows(op))
    return dict.fromkeys(t for t in inputs if t.is_float and t.shape and not t.is_constant)


def _lowest_maximum(row_maxima: Array) -> float:
    kept = row_maxima[row_maxima > _MASKED]
    return float(kept.min()) if kept.size else np.nan


def _inside(
    model: Model, tensors: list[Tensor], samples: Samples, whole: Sequence[Tensor] = ()
) -> dict[Tensor, Array]:
    """Let XNNPACK reduce each tensor while it is in cache. Leaves out those that are not finite.

    The `whole` ones are fetched, as are those that hold an infinity in the first sample.
    """
    graph, b = model.main, Builder()
    ends: dict[Tensor, list[Tensor]] = {}
    logits, rows = _logits(graph), {}

    def watch(made: Iterable[Tensor]) -> None:
        for tensor in made:
            if tensor.is_float:
                ranked = tensor if tensor.shape else b.reshape(tensor, [-1])
                axes = range(len(ranked.shape))
                ends[tensor] = [b.reduce(c, ranked, axes) for c in ("REDUCE_MIN", "REDUCE_MAX")]
            if tensor in logits:
                rows[tensor] = b.reduce("REDUCE_MAX", tensor, [len(tensor.shape) - 1])

    watch(graph.inputs)
    for op in graph.operators:
        b.operators.append(op)
        watch(op.outputs)
    flat = [end for tensor in tensors for end in ends[tensor]]
    packed = b.add("PACK", flat, [len(flat)], "PackOptions", valuesCount=len(flat))
    # XNNPACK's reductions do not say when they meet a NaN.
    risky = [op.outputs[0] for op in graph.operators if op.has(Trait.MAKES_NAN)]
    outputs = packed, *rows.values(), *risky, *whole
    session = Session.simulating(model, Graph(graph.inputs, outputs, tuple(b.operators)))
    if not whole and any(_is_unbounded(t) for op in graph.operators for t in op.operands):
        peaks = np.abs(session.run(samples[0])[0]).reshape(-1, 2).max(1)
        if unbounded := list(compress(tensors, peaks >= FLT_MAX)):
            return _inside(model, tensors, samples, unbounded)

    def read(_: int, made: list[Array]) -> tuple[Array, list[float], bool, list[Array]]:
        values = iter(made)
        first, lowest = next(values), [_lowest_maximum(next(values)) for _ in rows]
        has_nan = any([np.isnan(next(values)).any() for _ in risky])  # noqa: C419
        return first, lowest, has_nan, [record_of(next(values), logits=t in logits) for t in whole]

    pairs, row_maxima, nans, fetched = zip(
        *track(session.run_all(samples, read), "calibrate", len(samples)), strict=True
    )
    if any(nans):
        return {}
    records = np.zeros((len(tensors), len(samples), 5), np.float32)
    records[..., :2] = np.reshape(pairs, (len(samples), -1, 2)).swapaxes(0, 1)
    records[..., ROW_MAXIMUM] = np.nan
    by_tensor = dict(zip(tensors, records, strict=True))
    for tensor, column in zip(rows, zip(*row_maxima, strict=True), strict=True):
        by_tensor[tensor][:, ROW_MAXIMUM] = column
    finite = compress(tensors, np.abs(records[..., :2]).max((1, 2)) < FLT_MAX)
    stacked = map(np.stack, zip(*fetched, strict=True))
    return {t: by_tensor[t] for t in finite} | dict(zip(whole, stacked, strict=True))


def _is_unbounded(tensor: Tensor) -> bool:
    """Whether a tensor is one infinite number, as for a mask or the padding of a max pool."""
    scalar = tensor.is_constant and tensor.is_float and tensor.size == 1
    return bool(scalar and abs(tensor.values.item()) >= FLT_MAX)


def record_of(values: Array, *, logits: bool = False) -> Array:
    finite = values[np.abs(values) < FLT_MAX]
    ends = (finite.min(), finite.max()) if finite.size else (np.nan, np.nan)
    lowest_maximum = (
        _lowest_maximum(np.asarray(values.max(-1))) if logits and values.size else np.nan
    )
    return np.array(
        [*ends, (values <= -FLT_MAX).any(), (values >= FLT_MAX).any(), lowest_maximum], "f4"
    )


@dataclass
class _Watched:
    session: Session
    fetched: list[Tensor]
    recorded: list[Tensor]
    logits: dict[Tensor, None]


class _Observer:
    """Looks at whole tensors, and follows IF and WHILE into their graphs."""

    def __init__(self, model: Model, skip: set[Tensor], *, resume: bool = False) -> None:
        self.model, self.resume, self.watched = model, resume, {}
        self.followed = {op for op in model.operators if _can_follow(model, op)}
        bodies = {model.graphs[index] for op in self.followed for index in op.subgraphs}
        for graph in (model.main, *bodies):
            recorded = [t for t in graph.activations if t.is_float and t not in skip]
            passed = [t for op in graph.operators if op in self.followed for t in op.operands]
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
        outputs = watched.session.run(inputs, resume=self.resume)
        values = dict(zip(watched.fetched, outputs, strict=True))
        seen += [(t, record_of(values[t], logits=t in watched.logits)) for t in watched.recorded]
        for op in graph.operators:
            if op in self.followed:
                self.follow(op, [values[tensor] for tensor in op.operands], seen)
        return [values[tensor] for tensor in graph.outputs]

    def follow(self, op: Operator, inputs: list[Array], seen: list[tuple[Tensor, Array]]) -> None:
        if op.code == "IF":
            self.run(
                called(self.model, op, "then" if inputs[0].all() else "else"), inputs[1:], seen
            )
            return
        while self.run(called(self.model, op, "cond"), inputs, seen)[0].all():
            inputs = self.run(called(self.model, op, "body"), inputs, seen)


def _can_follow(model: Model, op: Operator) -> bool:
    """A graph that shares variables with its caller cannot run on its own."""
    if op.code not in ("IF", "WHILE") or any(t.dtype is DType.other for t in op.operands):
        return False
    reached = [model.graphs[index] for index in op.subgraphs]
    for graph in reached:
        inner = {model.graphs[index] for caller in graph.operators for index in caller.subgraphs}
        reached += inner.difference(reached)
    return not has_variables(Model(tuple(reached)))
