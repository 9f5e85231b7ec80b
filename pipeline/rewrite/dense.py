"""Writes a FULLY_CONNECTED as a 1x1 convolution, which more runtimes compute by channel."""

import math
from dataclasses import replace

import numpy as np

from pipeline.graph import DType, Model, Operator, Options, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.graph.ops import VALID
from pipeline.rewrite.base import Changes, each_match

_SUFFIX = "/pixels"


@each_match
def dense_to_pointwise(_: Matcher, op: Operator) -> Changes:
    """per-channel uint8 FULLY_CONNECTED     =>     RESHAPE -> CONV_2D -> RESHAPE"""
    require(op.code == "FULLY_CONNECTED" and op.data_input.dtype is DType.uint8)
    require(op.weights.grid and len(op.weights.grid.scale) > 1)
    x, y, b = op.data_input, op.outputs[0], Builder(op.layer)
    outputs, depth = op.weights.shape
    shape = outputs, 1, 1, depth
    data = np.reshape(np.asarray(op.weights.data), shape)
    weights = replace(op.weights, data=data, shape=shape, shape_signature=None)
    fields = {"strideH": 1, "strideW": 1, "dilationHFactor": 1, "dilationWFactor": 1}
    fields |= {"padding": VALID, "fusedActivationFunction": int(op.activation)}
    conv = replace(op, code="CONV_2D", options=Options("Conv2DOptions", fields), version=1)
    conv = conv.with_inputs({1: weights})
    if len(x.shape) == len(y.shape) == 4:
        return {op: [conv]}
    sizes = y.shape_signature or y.shape
    if sizes.count(-1) <= 1:
        rows = -1 if x.is_dynamic else math.prod(y.shape[:-1])
        pixels, made = _row(x, rows, depth), _row(y, rows, outputs)
        b.reshape(x, [1, 1, rows, depth], into=pixels)
        b.operators.append(replace(conv.with_inputs({0: pixels}), outputs=(made,)))
        b.reshape(made, sizes, into=y)
    else:  # No constant shape has two dynamic sizes.
        require(len(x.shape) == len(y.shape) == 3)
        pixels, made = _expanded(x), _expanded(y)
        b.add("EXPAND_DIMS", [x, constant("", 0, DType.int32)], pixels)
        b.operators.append(replace(conv.with_inputs({0: pixels}), outputs=(made,)))
        b.add("SQUEEZE", [made], y, "SqueezeOptions", squeezeDims=[0])
    return {op: b.operators}


def _row(tensor: Tensor, rows: int, channels: int) -> Tensor:
    """A tensor's values as an image with one row of pixels."""
    shape, signature = (1, 1, tensor.size // channels, channels), (1, 1, rows, channels)
    name = tensor.name + _SUFFIX
    return replace(tensor, name=name, shape=shape, shape_signature=signature if rows < 0 else None)


def _expanded(tensor: Tensor) -> Tensor:
    shape, signature = (1, *tensor.shape), (1, *(tensor.shape_signature or tensor.shape))
    return replace(tensor, name=tensor.name + _SUFFIX, shape=shape, shape_signature=signature)


def with_layer_names(model: Model) -> Model:
    """Give a convolution's output the name of the layer's, where the RESHAPE to that is gone."""
    names = {tensor.name for tensor in model.activations}
    made = (op.outputs[0] for op in model.operators if op.code == "CONV_2D")
    plain = {tensor: tensor.name.removesuffix(_SUFFIX) for tensor in made}
    free = {t: replace(t, name=name) for t, name in plain.items() if name not in names}
    return model.rewired(free) if free else model
