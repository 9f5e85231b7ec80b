"""Chooses the gates that remove the most noise for the bytes that they add."""

from functools import reduce
from operator import or_

import numpy as np

from pipeline.analysis.proxy_outputs import with_proxy_outputs
from pipeline.config.tuning import TUNING
from pipeline.engine.probe import Change, Probe
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Operator
from pipeline.graph.arithmetic import activation_grid
from pipeline.plan.recipe import Recipe

# A channel has two scales, two zero points and a bias; an operator has names and tables.
_CHANNEL_BYTES, _OPERATOR_BYTES = 28, 600


def _overhead(op: Operator) -> int:
    return _OPERATOR_BYTES + _CHANNEL_BYTES * op.outputs[0].shape[-1]


def affordable_gates(recipe: Recipe, operators: list[Operator], samples: Samples) -> Array:
    """Whether each of the operators gets its gate."""
    bits = recipe.scheme.default.weights.bits
    layers = (op for op in recipe.model.operators if op.layout)
    size = sum(op.weights.size * bits / 8 + _overhead(op) for op in layers)
    room = max(TUNING.gate_growth * size, TUNING.min_gate_bytes)
    prices = np.array(list(map(_overhead, operators)))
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
    probe.load(samples.spread(TUNING.gate_samples))
    size = int(probe.work(changes, TUNING.gate_samples) // TUNING.gate_work) + 1
    trials = [reduce(or_, changes[at : at + size]) for at in range(0, len(changes), size)]
    return np.repeat(probe.noises(trials, "try gates").mean(1), size)[: len(changes)]
