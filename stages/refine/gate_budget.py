"""Chooses the gates that remove the most noise for the bytes that they add."""

from functools import reduce
from operator import or_

import numpy as np

from pipeline.analysis.proxy_outputs import with_proxy_outputs
from pipeline.engine.probe import Change, Probe
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Operator
from pipeline.graph.arithmetic import activation_grid
from pipeline.plan.recipe import Recipe

# The gates may add this share to the file, and a tiny model may still have a few.
_MOST_GROWTH, _LEAST_ROOM = 0.08, 4096
# A channel has two scales, two zero points and a bias; an operator has names and tables.
_CHANNEL_BYTES, _OPERATOR_BYTES = 28, 600
# The gates are ranked on this many samples, and with at most this much work; see Probe.work.
_SAMPLES, _WORK = 4, 2.5e11


def _overhead(op: Operator) -> int:
    return _OPERATOR_BYTES + _CHANNEL_BYTES * op.outputs[0].shape[-1]


def affordable_gates(recipe: Recipe, operators: list[Operator], samples: Samples) -> Array:
    """Whether each of the operators gets its gate."""
    bits = recipe.scheme.default.weights.bits
    layers = (op for op in recipe.model.operators if op.layout)
    size = sum(op.weights.size * bits / 8 + _overhead(op) for op in layers)
    room, prices = max(_MOST_GROWTH * size, _LEAST_ROOM), np.array(list(map(_overhead, operators)))
    chosen = np.full(len(operators), prices.sum() <= room)
    if not chosen.all():
        for index in np.argsort(-_noises(recipe, operators, samples) / prices, kind="stable"):
            chosen[index] = prices[index] <= room
            room -= prices[index] * chosen[index]
    return chosen


def _noises(recipe: Recipe, operators: list[Operator], samples: Samples) -> Array:
    """From rounding the large tensors around each operator; in a big graph, several at once."""
    graph, dtype = recipe.model.main, recipe.scheme.default.activations
    spans, changes = recipe.clamped(dtype).spans, []
    for op in operators:
        last = graph.consumers[op.outputs[0]][0] if op.code == "LOGISTIC" else op
        tensors = max(op.operands, key=lambda tensor: tensor.size), last.outputs[0]
        changes.append(Change({t: activation_grid(spans[t], dtype) for t in tensors}))
    probe = Probe(with_proxy_outputs(recipe.model))
    probe.load(samples.spread(_SAMPLES))
    size = int(probe.work(changes, _SAMPLES) // _WORK) + 1
    trials = [reduce(or_, changes[at : at + size]) for at in range(0, len(changes), size)]
    return np.repeat(probe.noises(trials, "try gates").mean(1), size)[: len(changes)]
