"""Spells out what onert's loader needs and other runtimes infer."""

from dataclasses import replace

import numpy as np

from pipeline.graph import DType, Model, Operator, constant
from pipeline.plan.arithmetic import round_bias
from pipeline.plan.weights import stored
from pipeline.targets.rule import LAYERS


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
