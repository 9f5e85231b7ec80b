"""Opens the way for equalization through HARD_SWISH and SiLU, with 8-bit operators alone.

    CONV -> HARD_SWISH     =>     CONV / 6 -+--------------------------------> MUL
                                            +-> 1x1 DEPTHWISE (6x + 3, RELU6) -^

The product passes any per-channel scale on, and the depthwise weights undo it for the gate. SiLU
is such a product already, and gets the depthwise operator before its LOGISTIC. The factors of a
squeeze-and-excite block get one too, so that its input and output can be scaled apart.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.graph import Graph, Operator, Range, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.operator import Activation
from pipeline.plan.recipe import Recipe
from pipeline.targets import Granularity
from stages.refine.channels import Channels
from stages.refine.scaling import private, scaled_layer

# A gate is worth its operator where the median channel uses less than this share of the range.
CROWDED = 0.4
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
        source, b = op.sources[0], Builder(op.layer)
        gate = _depthwise(b, source, 6, 3, Activation.RELU6)
        b.map("MUL", source, gate, into=op.outputs[0])
        maker = self.graph.producer[source]
        self.changes[op] = b.operators
        self.changes[maker] = [scaled_layer(maker, None, np.full(source.shape[-1], 1 / 6))]
        self.shut(op, 1 / 6)
        self.spans[gate] = 0.0, 6.0

    def silu(self, op: Operator) -> None:
        self.shut(op, 1)
        self.before(op, op.sources[0])

    def excitation(self, op: Operator) -> None:
        factors = min(op.sources, key=lambda tensor: tensor.size)
        copy = self.before(op, factors)
        for table in (self.channels.extremes, self.channels.usual):
            table[copy] = table[factors]

    def before(self, op: Operator, source: Tensor) -> Tensor:
        """Put a depthwise operator that changes nothing before an input."""
        b = Builder(op.layer)
        copy = _depthwise(b, source, 1, 0, Activation.NONE)
        self.changes[op] = [*b.operators, op.rewired({source: copy})]
        self.spans[copy] = self.spans[source]
        return copy

    def shut(self, op: Operator, factor: float) -> None:
        """The gate's input needs no range below where it shuts, and is scaled by `factor`."""
        source, extremes, usual = op.sources[0], self.channels.extremes, self.channels.usual
        extremes[source] = np.maximum(extremes[source], _SHUT[op.code]) * factor
        usual[source] = np.minimum(usual[source] * factor, np.abs(extremes[source]))
        self.spans[source] = float(extremes[source].min()), float(extremes[source].max())


def wanting_gates(recipe: Recipe, channels: Channels) -> list[Operator]:
    """The operators that stand in the way of evening out a crowded tensor."""
    if recipe.scheme.default.granularity is Granularity.layer:
        return []  # The gates' weights would not be exact.
    graph, own, found = recipe.model.main, private(recipe.model), []
    for op in graph.operators:
        if uneven := _uneven_result(graph, op, channels, own) or _excitation(graph, op, channels):
            sizes = channels.sides(uneven).sum(0)
            if np.quantile(sizes, 0.1 if op.code == "MUL" else 0.5) < CROWDED * sizes.max():
                found.append(op)
    return found


def with_gates(
    recipe: Recipe, channels: Channels, operators: list[Operator]
) -> tuple[Recipe, Channels]:
    copied = Channels(dict(channels.extremes), dict(channels.usual))
    gates = _Gates(recipe.model.main, copied, dict(recipe.ranges.observed))
    opening = {"HARD_SWISH": gates.hard_swish, "LOGISTIC": gates.silu, "MUL": gates.excitation}
    for op in operators:
        opening[op.code](op)
    ranges = replace(recipe.ranges, observed=gates.spans)
    return replace(recipe, model=recipe.model.replacing(gates.changes), ranges=ranges), copied


def is_gate(op: Operator) -> bool:
    """A depthwise operator that scales each channel alone. Its one weight is stored exactly."""
    return op.code == "DEPTHWISE_CONV_2D" and op.sources[1].shape[1:3] == (1, 1)


def _uneven_result(
    graph: Graph, op: Operator, channels: Channels, own: set[Operator]
) -> Tensor | None:
    """The output of the HARD_SWISH or SiLU that this operator is, or starts, after a layer."""
    if op.code not in _SHUT or (source := op.sources[0]) not in channels.usual:
        return None
    maker, readers = graph.producer[source], set(graph.consumers[source])
    if maker not in own or maker.activation is not Activation.NONE:
        return None
    last = op if op.code == "HARD_SWISH" else graph.sole_consumer(op.outputs[0])
    if last is None or readers != {op, last} or last.code not in ("HARD_SWISH", "MUL"):
        return None
    usable = len(source.shape) == 4 and source not in graph.outputs
    return last.outputs[0] if usable and last.outputs[0] in channels.usual else None


def _excitation(graph: Graph, op: Operator, channels: Channels) -> Tensor | None:
    """The factors of a squeeze-and-excite MUL."""
    if op.code != "MUL" or not all(t in channels.usual and len(t.shape) == 4 for t in op.sources):
        return None
    small, large = sorted(op.sources, key=lambda tensor: tensor.size)
    is_excitation = small.shape[1:3] == (1, 1) and small.size < large.size
    return small if is_excitation and graph.sole_consumer(small) else None


def _depthwise(b: Builder, source: Tensor, factor: float, offset: float, act: Activation) -> Tensor:
    name, channels = f"{b.layer}/gate", source.shape[-1]
    weights = constant("gate_weights", np.full((1, 1, 1, channels), factor))
    inputs = source, weights, constant("gate_bias", np.full(channels, offset))
    fields = {"strideH": 1, "strideW": 1, "depthMultiplier": 1, "fusedActivationFunction": int(act)}
    return b.add("DEPTHWISE_CONV_2D", inputs, source.like(name), "DepthwiseConv2DOptions", **fields)
