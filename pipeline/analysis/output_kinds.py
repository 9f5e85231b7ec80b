"""Infers what each output carries, from the graph and from the float model's values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pipeline.analysis.parts import output_parts
from pipeline.analysis.proxy_outputs import final_softmax
from pipeline.formats.task import Kind, Part, Task
from pipeline.graph import Array, Graph, Operator, Tensor, Trait

# More columns than this are features or classes, not quantities.
MOST_COLUMNS = 32
# Columns are unlike if one's spread is this far under another's, or this far under the whole's.
UNLIKE_SPREADS, UNLIKE_MEANS = 4.0, 16.0
# Fewer values than this say nothing about a spread.
_FEWEST = 6
# Raw scores reach this far below zero, and at most this share of them is above it.
SCORES_REACH, SCORES_POSITIVE = -15.0, 0.25
# A spread under this share of the mean is float32's own rounding.
_CONSTANT = 1e-5
_RANKING = "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "TOPK_V2"


def sigmoid(x: Array) -> Array:
    squashed: Array = 0.5 + 0.5 * np.tanh(x / 2)
    return squashed


def _ranked_rows(op: Operator) -> int:
    if "Detection_PostProcess" in op.label:
        return max(op.outputs[0].shape[1:2] or (1,))
    return op.outputs[0].shape[-1] if op.code in _RANKING and op.outputs[0].shape else 0


def detection_rows(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> dict[int, int]:
    """The outputs whose rows follow a sorting, with the number of rows; 0 for their count."""
    rows: dict[Tensor, int] = {}
    for op in graph.operators:
        count = _ranked_rows(op) or max((rows.get(t, 0) for t in op.operands), default=0)
        if count and not op.macs and not op.has(Trait.REDUCES):
            rows |= dict.fromkeys(op.outputs, count)
    found = {}
    for index, (output, shape) in enumerate(zip(graph.outputs, shapes, strict=True)):
        first = next((size for size in shape if size > 1), 0)
        # The stored shapes of a custom operator's outputs may be empty.
        if output in rows and (first in (0, rows[output]) or rows[output] == 1):
            found[index] = first
    return found if any(found.values()) else {}


def task_of(graph: Graph, runs: Sequence[Sequence[Array]], declared: Mapping[int, Kind]) -> Task:
    """`runs` holds the float outputs of some samples. A declared kind overrides the inferred."""
    shapes = [values.shape for values in runs[0]]
    rows = {i: n for i, n in detection_rows(graph, shapes).items() if i not in declared}
    for index in (i for i, kind in declared.items() if kind is Kind.detections):
        rows[index] = next((size for size in shapes[index] if size > 1), 0)
    kinds, parts = dict.fromkeys(rows, Kind.detections), list[Part]()
    for whole in output_parts(graph):
        index, kind = whole.output, declared.get(whole.output)
        if index in rows:
            parts += [whole] * bool(rows[index])
        elif kind is Kind.plain or (kind is None and _is_plain(graph, whole)):
            parts.append(whole)
        else:
            outputs = [np.nan_to_num(run[index].astype("f8"), posinf=0, neginf=0) for run in runs]
            split = _columns(whole, outputs, kind)
            parts += [_centred(part, outputs) for part in split]
            found = Kind.columns if len(split) > 1 else Kind.values
            values = _gathered(whole, outputs)
            if kind is Kind.scores or (kind is None and _are_scores(graph, whole, values)):
                name, power = f"{whole.name}[as probabilities]", np.square(sigmoid(values)).mean()
                parts.append(replace(whole, name=name, probability_power=float(power)))
                found = Kind.scores
            kinds[index] = max(found, kinds.get(index, found), key=lambda x: x.value)
    return Task({i: kinds.get(i, Kind.plain) for i in range(len(shapes))}, parts, rows)


def _is_plain(graph: Graph, part: Part) -> bool:
    """Probabilities and whole numbers have a true zero."""
    producer = graph.producer.get(part.tensor)
    squashes = producer is not None and producer.code in ("LOGISTIC", "SOFTMAX")
    return squashes or not part.tensor.is_float or final_softmax(graph, part.tensor) is not None


def _gathered(part: Part, outputs: Sequence[Array]) -> Array:
    return np.concatenate([part.of(values).reshape(-1) for values in outputs])


def _columns(part: Part, outputs: Sequence[Array], kind: Kind | None) -> list[Part]:
    """A part for each column along the last axis, if they are unlike; or else the part itself."""
    width = outputs[0].shape[-1] if outputs[0].ndim else 1
    if kind not in (None, Kind.columns) or width < 2 or (kind is None and width > MOST_COLUMNS):
        return [part]
    own = np.ones(width, bool) if part.mask is None else part.mask
    columns = [
        replace(part, name=f"{part.name}[column {at}]", mask=mask)
        for at in range(width)
        if (mask := own & (np.arange(own.size) % width == at)).any()
    ]
    spreads = [_spread(_gathered(column, outputs)) for column in columns]
    least = min(filter(None, spreads), default=np.inf)
    whole = _spread(_gathered(part, outputs))
    unlike = max(max(spreads, default=0) / UNLIKE_SPREADS, whole / UNLIKE_MEANS) > least
    varying = [column for column, spread in zip(columns, spreads, strict=True) if spread]
    if not varying or (kind is None and not unlike):
        return [part]
    # A constant column has no signal of its own, so it is measured within the whole.
    return varying + [part] * (len(varying) < len(columns))


def _spread(values: Array) -> float:
    spread = float(values.std()) if values.size >= _FEWEST else 0.0
    return spread if spread and spread > _CONSTANT * abs(values.mean()) else 0.0


def _centred(part: Part, outputs: Sequence[Array]) -> Part:
    values = _gathered(part, outputs)
    return replace(part, offset=float(values.mean())) if _spread(values) else part


def _are_scores(graph: Graph, part: Part, values: Array) -> bool:
    """An output that has the rows of an input is a signal, such as a spectrum in decibels."""
    output = graph.outputs[part.output]
    if output.shape[-1:] != (1,) and any(tensor.shape == output.shape for tensor in graph.inputs):
        return False
    return bool(values.min(initial=0) < SCORES_REACH and 0 < np.mean(values > 0) <= SCORES_POSITIVE)
