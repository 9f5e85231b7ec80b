"""Finds the state that a caller feeds back, from an output of one run to an input of the next."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.graph import Array, Graph, Operator, Tensor, Trait

_STATE_NAME = re.compile(r"state|memory|hidden|cache|(^|[^a-z])[hc]([^a-z]|$)", re.IGNORECASE)
# A state is gated or shifted on its way, where a residual connection is only added.
_FORGETTING = "MUL", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "DYNAMIC_UPDATE_SLICE"


def _reached(graph: Graph, start: Tensor, *, through_weights: bool) -> set[Tensor]:
    reached = {start}
    for op in graph.operators:
        if (through_weights or not op.macs) and not reached.isdisjoint(op.operands):
            reached.update(op.outputs)
    return reached


def _carrying(graph: Graph, made: Tensor, given: Tensor) -> set[Operator]:
    """The operators on the ways from an input to an output that pass no weights."""
    after, before, path = _reached(graph, given, through_weights=False), {made}, set()
    for op in reversed(graph.operators):
        if not op.macs and not before.isdisjoint(op.outputs) and not after.isdisjoint(op.operands):
            before.update(op.operands)
            path.add(op)
    return path


def possible_state(graph: Graph) -> list[tuple[int, int]]:
    """The pairs of an output and a float input of its shape that it depends on, last first."""
    if min(len(graph.inputs), len(graph.outputs)) < 2:
        return []
    pairs = []
    for at, given in enumerate(graph.inputs):
        alike = [i for i, t in enumerate(graph.outputs) if t.is_float and t.shape == given.shape]
        reached = _reached(graph, given, through_weights=True) if alike and given.is_float else ()
        pairs += [(index, at) for index in alike if graph.outputs[index] in reached]
    return sorted(pairs, reverse=True)


def inferred_state(
    graph: Graph, samples: Sequence[Sequence[Array]], outputs: Sequence[Sequence[Array]]
) -> dict[int, int]:
    """Pair outputs with inputs, given consecutive samples and their float outputs."""

    def evidence(pair: tuple[int, int]) -> int:
        index, at = pair
        made, given = graph.outputs[index], graph.inputs[at]
        steps = list(zip(outputs, samples[1:], strict=False))
        recorded = [b for a, b in steps if b[at].any() and np.allclose(a[index], b[at], 1e-2, 1e-4)]
        path = _carrying(graph, made, given)
        carried = any(op.code in _FORGETTING for op in path)
        hinted = _STATE_NAME.search(given.name) or not any(sample[at].any() for sample in samples)
        # The first input is the signal, unless the samples show otherwise.
        return 4 * (len(recorded) > len(steps) / 2) + (at > 0) * (2 * carried + bool(hinted))

    state: dict[int, int] = {}
    for index, at in sorted(possible_state(graph), key=evidence, reverse=True):
        free = index not in state and at not in state.values()
        if free and evidence((index, at)) and len(state) + 1 < len(graph.inputs):
            state[index] = at
    return state


def state_path(graph: Graph, state: Mapping[int, int]) -> set[Operator]:
    """The operators that carry a state to the next run, or only move it in or out.

    Rounding there adds up over a stream, and a state may outgrow any calibrated range.
    """
    path: set[Operator] = set()
    for index, at in state.items():
        path |= _carrying(graph, graph.outputs[index], graph.inputs[at])
        joined, split = {graph.outputs[index]}, {graph.inputs[at]}
        for op in reversed(graph.operators):
            if op.has(Trait.MOVES) and not joined.isdisjoint(op.outputs):
                joined.update(op.operands)
                path.add(op)
        for op in graph.operators:
            if (
                op.has(Trait.MOVES)
                and not op.has(Trait.JOINS)
                and not split.isdisjoint(op.operands)
            ):
                split.update(op.outputs)
                path.add(op)
    return path
