"""The last touches that a model needs for onert."""

from dataclasses import replace

import numpy as np

from pipeline.graph import DType, Grid, Model, Operator, constant
from pipeline.plan.arithmetic import round_bias
from pipeline.plan.weights import stored
from pipeline.targets.rule import LAYERS

# Moving a divisor from here up to an even number changes a layer's gain by 1% at most.
_LEAST_DIVISOR = 100


def for_onert(model: Model) -> Model:
    """onert crashes on a tensor without a name, and refuses an absent bias or shape."""
    model = model.replacing({op: [_complete(op)] for op in model.operators})
    nameless = (tensor for tensor in model.tensors if not tensor.name)
    return model.rewired({t: replace(t, name=f"unnamed_{i}") for i, t in enumerate(nameless)})


def _complete(op: Operator) -> Operator:
    if op.code == "RESHAPE" and op.input(1) is None:
        made = op.outputs[0]
        shape = constant(f"{op.name}_shape", made.shape_signature or made.shape, DType.int32)
        return op.with_inputs({1: shape})
    if op.code not in ("CONV_2D", "DEPTHWISE_CONV_2D") or op.input(LAYERS[op.code].bias):
        return op
    layer = LAYERS[op.code]
    source, weights = op.sources[layer.source], op.sources[layer.weights]
    bias = constant(f"{op.name}_bias", np.zeros(weights.shape[layer.axis]))
    if source.is_quantized and source.grid and weights.grid:
        bias = stored(bias, *round_bias(bias.values, source.grid, weights.grid))
    return op.with_inputs({layer.bias: bias})


def rounding_once(op: Operator) -> Operator:
    """Nudge a layer's weight scale until onert rounds its sums as the simulation does.

    onert rescales in two rounded steps, so a sum just below half a step goes up. No sum lies
    there if the whole factor is a shade over 1/n, for an even n.
    """
    layer = LAYERS.get(op.code)
    if layer is None or not op.outputs[0].is_quantized:
        return op
    source, weights, made = (
        float(t.grid.scale[0])
        for t in (op.sources[layer.source], op.sources[layer.weights], op.outputs[0])
        if t.grid
    )
    divisor = 2 * round(made / (source * weights) / 2)
    if divisor < _LEAST_DIVISOR:
        return op
    scale = np.float32(made / source / divisor * (1 + 1 / (1024 * divisor)))
    scales = {layer.weights: scale, layer.bias: scale * np.float32(source)}
    return op.with_inputs(
        {
            index: replace(t, grid=Grid.of(t.dtype, new, t.grid.zero_point))
            for index, new in scales.items()
            if (t := op.input(index)) and t.grid
        }
    )
