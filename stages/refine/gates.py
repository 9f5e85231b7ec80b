"""Opens the way for equalization through HARD_SWISH and SiLU, with 8-bit operators alone.

    CONV -> HARD_SWISH     =>     CONV / 6 -+--------------------------------> MUL
                                            +-> 1x1 DEPTHWISE (6x + 3, RELU6) -^

The product passes any per-channel scale on, and the depthwise weights undo it for the gate. SiLU
is such a product already, and gets the depthwise operator before its LOGISTIC. The factors of a
squeeze-and-excite block get one too, so that its input and output can be scaled apart.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.analysis.proxy_outputs import with_proxy_outputs
from pipeline.analysis.weights import sole_users
from pipeline.config.tuning import TUNING
from pipeline.engine.probe import Change, Probe
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Granularity, Graph, Operator, Range, Tensor, constant
from pipeline.graph.arithmetic import activation_grid
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, matches, require
from pipeline.graph.operator import Activation
from pipeline.plan.cycles import counts_cycles, layer_cycles
from pipeline.plan.recipe import Recipe
from pipeline.rewrite.base import rewritten
from pipeline.rewrite.scaling import rescaled
from stages.refine.channels import Channels

# A channel has two scales, two zero points and a bias; an operator has names and tables.
_CHANNEL_BYTES, _OPERATOR_BYTES = 28, 600
# At 20 dB, wider layers remove about this much noise for each share of cycles that they add.
_NOISE_FOR_ALL_CYCLES = 0.1
# Below these inputs the gates are shut.
_SHUT = {"HARD_SWISH": -3.0, "LOGISTIC": -8.0}


@dataclass
class _Gates:
    """What the gates change, gathered one gate at a time."""

    graph: Graph
    channels: Channels
    spans: dict[Tensor, Range]
    changes: dict[Operator, list[Operator]] = field(default_factory=dict)

    def hard_swish(self, op: Operator) -> None:
        x, b = op.operands[0], Builder(op.layer)
        gate = _depthwise(b, x, 6, 3, Activation.RELU6)
        b.map("MUL", x, gate, into=op.outputs[0])
        maker = self.graph.producer[x]
        self.changes[op] = b.operators
        self.changes[maker] = [rescaled(maker, None, np.full(x.shape[-1], 1 / 6))]
        self.shut(op, 1 / 6)
        self.spans[gate] = 0.0, 6.0

    def silu(self, op: Operator) -> None:
        self.shut(op, 1)
        self.before(op, op.operands[0])

    def excitation(self, op: Operator) -> None:
        factors = min(op.operands, key=lambda tensor: tensor.size)
        copy = self.before(op, factors)
        for table in (self.channels.extremes, self.channels.usual):
            table[copy] = table[factors]

    def before(self, op: Operator, x: Tensor) -> Tensor:
        """Put a depthwise operator that changes nothing before an input."""
        b = Builder(op.layer)
        copy = _depthwise(b, x, 1, 0, Activation.NONE)
        self.changes[op] = [*b.operators, op.rewired({x: copy})]
        self.spans[copy] = self.spans[x]
        return copy

    def shut(self, op: Operator, factor: float) -> None:
        """The gate's input needs no range below where it shuts, and is scaled by `factor`."""
        x, extremes, usual = op.operands[0], self.channels.extremes, self.channels.usual
        extremes[x] = np.maximum(extremes[x], _SHUT[op.code]) * factor
        usual[x] = np.minimum(usual[x] * factor, np.abs(extremes[x]))
        self.spans[x] = float(extremes[x].min()), float(extremes[x].max())


def wanting_gates(recipe: Recipe, channels: Channels) -> list[Operator]:
    """The operators that stand in the way of evening out a crowded tensor."""
    if recipe.scheme.default.granularity is Granularity.layer:
        return []  # The gates' weights would not be exact.
    own = sole_users(recipe.model)

    def crowded(match: Matcher, op: Operator) -> Operator:
        excites = op.code == "MUL"
        uneven = _excitation(match, op) if excites else _gated_result(match, op, own)
        require(all(tensor in channels.usual for tensor in (uneven, *op.operands)))
        sizes = channels.sides(uneven).sum(0)
        typical = np.quantile(sizes, TUNING.excite_quantile if excites else 0.5)
        require(typical < TUNING.crowded_share * sizes.max())
        return op

    return list(matches(recipe.model.main, crowded))


def with_gates(
    recipe: Recipe, channels: Channels, operators: list[Operator]
) -> tuple[Recipe, Channels]:
    copied = Channels(dict(channels.extremes), dict(channels.usual))
    gates = _Gates(recipe.model.main, copied, dict(recipe.ranges.observed))
    opening = {"HARD_SWISH": gates.hard_swish, "LOGISTIC": gates.silu, "MUL": gates.excitation}
    for op in operators:
        opening[op.code](op)
    gated = frozenset(tensor for op in operators for tensor in (*op.operands, *op.outputs))
    ranges = replace(recipe.ranges, observed=gates.spans, gated=gated)
    model = rewritten(recipe.model, lambda model: model.replacing(gates.changes))
    return replace(recipe, model=model, ranges=ranges), copied


def _gated_result(match: Matcher, op: Operator, own: set[Operator]) -> Tensor:
    """Match a HARD_SWISH or SiLU after one of `own`, and return its output."""
    require(op.code in _SHUT)
    x, graph = op.operands[0], match.graph
    require(match.producer(x) in own and match.producer(x).activation is Activation.NONE)
    last = op if op.code == "HARD_SWISH" else match.sole_reader(op.outputs[0], "MUL")
    require(set(graph.consumers[x]) == {op, last} and len(x.shape) == 4 and x not in graph.outputs)
    return last.outputs[0]


def _excitation(match: Matcher, op: Operator) -> Tensor:
    """Match a squeeze-and-excite MUL, and return the tensor of its factors."""
    small, large = sorted(op.operands, key=lambda tensor: tensor.size)
    require(len(small.shape) == len(large.shape) == 4 and small.shape[1:3] == (1, 1))
    require(small.size < large.size and match.sole_reader(small))
    return small


def _depthwise(b: Builder, x: Tensor, factor: float, offset: float, act: Activation) -> Tensor:
    name, channels = f"{b.layer}/gate", x.shape[-1]
    weights = constant("gate_weights", np.full((1, 1, 1, channels), factor))
    inputs = x, weights, constant("gate_bias", np.full(channels, offset))
    fields = {"strideH": 1, "strideW": 1, "depthMultiplier": 1, "fusedActivationFunction": int(act)}
    return b.add("DEPTHWISE_CONV_2D", inputs, x.like(name), "DepthwiseConv2DOptions", **fields)


def _overhead(op: Operator) -> int:
    return _OPERATOR_BYTES + _CHANNEL_BYTES * op.outputs[0].shape[-1]


def affordable_gates(recipe: Recipe, operators: list[Operator], samples: Samples) -> Array:
    """Choose, as a mask, the gates that remove the most noise for the bytes that they add."""
    if counts_cycles(recipe.scheme.target):
        return _worth_their_cycles(recipe, operators, samples)
    bits = recipe.scheme.default.weights.bits
    weighted = (op for op in recipe.model.operators if op.layout)
    size = sum(op.weights.size * bits / 8 + _overhead(op) for op in weighted)
    room = max(TUNING.gate_growth * size, TUNING.min_gate_bytes)
    prices = np.array(list(map(_overhead, operators)))
    chosen = np.full(len(operators), prices.sum() <= room)
    if not chosen.all():
        for index in np.argsort(-_noises(recipe, operators, samples) / prices, kind="stable"):
            chosen[index] = prices[index] <= room
            room -= prices[index] * chosen[index]
    return chosen


def _worth_their_cycles(recipe: Recipe, operators: list[Operator], samples: Samples) -> Array:
    """Choose the gates that remove more noise for their cycles than wider layers usually do."""
    # The cycles follow from the operators alone, so any channels will do.
    ranges = recipe.ranges.observed
    level = {t: np.resize(np.c_[list(ranges[t])], (2, 1)) for op in operators for t in op.operands}
    gated, _ = with_gates(recipe, Channels(level, level), operators)
    before, after = (layer_cycles(x, recipe.scheme.default) for x in (recipe, gated))
    shares = np.array([after[op.layer] - before[op.layer] for op in operators]) / sum(
        before.values()
    )
    noises = _noises(recipe, operators, samples)
    worth: Array = noises > _NOISE_FOR_ALL_CYCLES * shares
    return worth


def _noises(recipe: Recipe, operators: list[Operator], samples: Samples) -> Array:
    """Measure the output noise from rounding the large tensors around each operator."""
    graph, dtype = recipe.model.main, recipe.scheme.default.activations
    spans, changes = recipe.clamped(dtype).spans, []
    for op in operators:
        last = graph.consumers[op.outputs[0]][0] if op.code == "LOGISTIC" else op
        tensors = max(op.operands, key=lambda tensor: tensor.size), last.outputs[0]
        changes.append(Change({t: activation_grid(spans[t], dtype) for t in tensors}))
    probe = Probe(with_proxy_outputs(recipe.model))
    trials, sizes = probe.batched(changes, TUNING.gate_work, TUNING.gate_samples)
    probe.load(samples.spread(TUNING.gate_samples))
    return np.repeat(probe.noises(trials, "try gates").mean(1), sizes)
