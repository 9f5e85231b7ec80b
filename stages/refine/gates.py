"""Opens the way for equalization through HARD_SWISH and SiLU, with 8-bit operators alone.

    CONV -> HARD_SWISH     =>     CONV / 6 -+--------------------------------> MUL
                                            +-> 1x1 DEPTHWISE (6x + 3, RELU6) -^

The product passes any per-channel scale on, and the depthwise weights undo it for the gate. SiLU
is such a product already, and gets the depthwise operator before its LOGISTIC. The factors of a
squeeze-and-excite block get one too, so that its input and output can be scaled apart.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pipeline.graph import Array, Graph, Operator, Range, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.operator import Activation
from pipeline.plan.recipe import Recipe
from pipeline.targets import Granularity
from pipeline.targets.rule import LAYERS
from stages.refine.channels import Channels
from stages.refine.scaling import private, scaled_layer

# A gate is worth its operator where the median channel uses less than this share of the range.
import os
CROWDED = float(os.environ.get("CROWD", 0.4))
# Below these inputs the gates are shut.
_SHUT = {"HARD_SWISH": -3.0, "LOGISTIC": -8.0}


@dataclass
class Gates:
    changes: dict[Operator, list[Operator]] = field(default_factory=dict)
    spans: dict[Tensor, Range] = field(default_factory=dict)


def with_gates(recipe: Recipe, channels: Channels) -> tuple[Recipe, Channels]:
    extremes, usual = dict(channels.extremes), dict(channels.usual)
    if recipe.scheme.default.granularity is Granularity.layer:
        return recipe, channels  # The gates' weights would not be exact.
    graph, gates, own = recipe.model.main, Gates(), private(recipe.model)
    for op in graph.operators:
        if excitation := _uneven_excitation(graph, op, channels):
            scaled = _open_excitation(gates, op, excitation)
            extremes[scaled], usual[scaled] = extremes[excitation], usual[excitation]
            gates.spans[scaled] = recipe.ranges.observed[excitation]
        result = _gated_result(graph, op)
        if result not in extremes or op.sources[0] not in extremes:
            continue
        source, maker = op.sources[0], graph.producer[op.sources[0]]
        if maker not in own or maker.activation is not Activation.NONE or len(source.shape) != 4:
            continue
        ends, sizes = np.maximum(extremes[source], _SHUT[op.code]), channels.sides(result).sum(0)
        if np.median(sizes) < CROWDED * sizes.max():
            factor = 1 / 6 if op.code == "HARD_SWISH" else 1
            extremes[source] = ends * factor
            usual[source] = np.minimum(usual[source], np.abs(ends)) * factor
            (_open_hard_swish if op.code == "HARD_SWISH" else _open_silu)(gates, maker, op, ends)
    if not gates.changes:
        return recipe, channels
    ranges = replace(recipe.ranges, observed={**recipe.ranges.observed, **gates.spans})
    opened = replace(recipe, model=recipe.model.replacing(gates.changes), ranges=ranges)
    return opened, Channels(extremes, usual)


def is_gate(op: Operator) -> bool:
    """A depthwise operator that scales each channel alone. Its one weight is stored exactly."""
    return op.code == "DEPTHWISE_CONV_2D" and op.sources[LAYERS[op.code].weights].shape[1:3] == (1, 1)


def _gated_result(graph: Graph, op: Operator) -> Tensor | None:
    """The output of the HARD_SWISH or SiLU that this operator is, or starts."""
    if op.code not in _SHUT or op.sources[0] in graph.outputs:
        return None
    readers = graph.consumers[op.sources[0]]
    if op.code == "HARD_SWISH":
        return op.outputs[0] if len(readers) == 1 else None
    product = graph.sole_consumer(op.outputs[0])
    is_silu = product and product.code == "MUL" and set(readers) == {op, product}
    return product.outputs[0] if product and is_silu else None


def _depthwise(b: Builder, source: Tensor, factor: float, offset: float, act: Activation) -> Tensor:
    name, channels = f"{b.layer}/gate", source.shape[-1]
    weights = constant(f"{name}_weights", np.full((1, 1, 1, channels), factor))
    inputs = source, weights, constant(f"{name}_bias", np.full(channels, offset))
    fields = {"strideH": 1, "strideW": 1, "depthMultiplier": 1, "fusedActivationFunction": int(act)}
    return b.add("DEPTHWISE_CONV_2D", inputs, source.like(name), "DepthwiseConv2DOptions", **fields)


def _open_hard_swish(gates: Gates, maker: Operator, op: Operator, ends: Array) -> None:
    source, b = op.sources[0], Builder(op.layer)
    gate = _depthwise(b, source, 6, 3, Activation.RELU6)
    b.map("MUL", source, gate, into=op.outputs[0])
    gates.changes[op] = b.operators
    gates.changes[maker] = [scaled_layer(maker, None, np.full(source.shape[-1], 1 / 6))]
    gates.spans |= {source: (float(ends.min()) / 6, float(ends.max()) / 6), gate: (0.0, 6.0)}


def _open_silu(gates: Gates, maker: Operator, op: Operator, ends: Array) -> None:
    source, b = op.sources[0], Builder(op.layer)
    plain = _depthwise(b, source, 1, 0, Activation.NONE)
    gates.changes[op] = [*b.operators, op.with_inputs({0: plain})]
    gates.spans |= dict.fromkeys((source, plain), (float(ends.min()), float(ends.max())))


def _uneven_excitation(graph: Graph, op: Operator, channels: Channels) -> Tensor | None:
    """The factors of a squeeze-and-excite MUL, if some channels always get far smaller ones."""
    if op.code != "MUL" or not all(t in channels.usual and len(t.shape) == 4 for t in op.sources):
        return None
    small, large = sorted(op.sources, key=lambda tensor: tensor.size)
    sizes = channels.sides(small).sum(0)
    is_excitation = small.shape[1:3] == (1, 1) and small.size < large.size
    uneven = np.quantile(sizes, 0.1) < 2 * CROWDED * sizes.max()
    return small if is_excitation and uneven and graph.sole_consumer(small) else None


def _open_excitation(gates: Gates, op: Operator, factors: Tensor) -> Tensor:
    b = Builder(op.layer)
    scaled = _depthwise(b, factors, 1, 0, Activation.NONE)
    gates.changes[op] = [*b.operators, op.rewired({factors: scaled})]
    return scaled
