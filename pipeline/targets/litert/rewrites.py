"""Forms of convolutions that XNNPACK runs several times as fast, with the same function."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from pipeline.graph import DType, Mode, Operator, Options, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, Mismatch, require
from pipeline.graph.ops import SAME, VALID
from pipeline.rewrite.base import Changes, each_match
from pipeline.rewrite.fusion import same_padding, spatial_pad
from pipeline.targets.litert.kernels import DYNAMIC4, DYNAMIC8, INT8_W4
from pipeline.targets.litert.limits import has_even_depth, is_pointwise

# XNNPACK's 8-bit kernels read the channels at each tap of a filter in groups of this many.
_CHANNEL_GROUP = 8
# Folding must leave at most this share of a filter's groups, or it does not repay its operators.
_MOST_GROUPS_LEFT = 0.7
_LEAST_FOLDED_MACS = 2**18


@each_match
def split_transpose_convs(_: Matcher, op: Operator) -> Changes:
    """TRANSPOSE_CONV whose windows do not overlap     =>     1x1 CONV_2D -> DEPTH_TO_SPACE"""
    require(op.code == "TRANSPOSE_CONV" and op.has_weights and op.weights.is_float)
    x, output, size = op.data_input, op.outputs[0], op.option("strideH")
    require(op.weights.shape[1:3] == (size, size) and op.option("strideW") == size > 1)
    require(len(x.shape) == 4 and not x.is_dynamic and (op.bias is None or op.bias.is_constant))
    require(output.shape[1:3] == (size * x.shape[1], size * x.shape[2]))
    rows = op.weights.values.transpose(1, 2, 0, 3).reshape(-1, 1, 1, x.shape[3])
    offsets = np.resize(op.bias.values if op.bias else 0, len(rows))
    b, inputs = Builder(op.layer), (x, constant(op.weights.name, rows), constant("bias", offsets))
    fields = {"strideH": 1, "strideW": 1, "fusedActivationFunction": int(op.activation)}
    pixels = b.add("CONV_2D", inputs, (*x.shape[:3], len(rows)), "Conv2DOptions", **fields)
    b.add("DEPTH_TO_SPACE", [pixels], output, "DepthToSpaceOptions", blockSize=size)
    return {op: b.operators}


@each_match
def fold_columns(match: Matcher, op: Operator) -> Changes:
    """int8 CONV_2D with a stride, on few channels     =>     RESHAPE -> CONV_2D with fewer taps

    The reshape takes each `stride` neighbouring columns as the channels of one. An image's three
    channels fill less than half of a group, so the filter then wastes fewer of its products.
    """
    require(op.code == "CONV_2D" and op.data_input.dtype is DType.int8)
    return with_folded_columns(match, op)


def with_folded_columns(match: Matcher, op: Operator) -> Changes:
    x, stride, changes = op.data_input, op.option("strideW"), {}
    vertical, (left, _) = _padding(op)
    with suppress(Mismatch):
        pad = spatial_pad(match, op)
        x, changes = pad.operands[0], {pad: list[Operator]()}
        vertical, (left, _) = pad.operands[1].values[1:3].tolist()
    weights, (_, height, width, channels) = _folded_weights(op, left), x.shape
    left, b = -(-left // stride), Builder(op.layer)
    right = op.outputs[0].shape[2] + weights.shape[2] - 1 - left - width // stride
    require(width % stride == 0 and right >= 0)
    shape = height, width // stride, stride * channels
    folded = b.add("RESHAPE", [x, _ints([-1, *shape])], _resized(x, "folded", shape))
    if any(amounts := [0, 0, *vertical, left, right, 0, 0]):
        shape = height + sum(vertical), shape[1] + left + right, shape[2]
        inputs = folded, _ints(np.reshape(amounts, (4, 2)))
        folded = b.add("PAD", inputs, _resized(x, "padded", shape))
    made = op.with_inputs({0: folded, 1: weights}).with_options(strideW=1, padding=VALID)
    return {**changes, op: [*b.operators, made]}


@each_match
def pointwise_to_dense(_: Matcher, op: Operator) -> Changes:
    """1x1 CONV_2D with dynamic range or 4-bit weights     =>     FULLY_CONNECTED

    Only this has a fast 4-bit kernel. And it rounds each pixel on a scale of its own, which only
    the newest XNNPACK does for the convolution.
    """
    require(is_pointwise(op) and op.weights.is_quantized)
    x, narrow = op.data_input, op.weights.dtype is DType.int4
    require(x.is_float or (narrow and x.dtype is DType.int8))
    require(not narrow or has_even_depth(op))
    return {op: [_dense(op)]}


def as_written(op: Operator, mode: Mode) -> Operator:
    """An operator in the shape that these rewrites give it in a mode, to predict its time."""
    if is_pointwise(op) and mode in (DYNAMIC8, DYNAMIC4, INT8_W4):
        return _dense(op)
    with suppress(Mismatch):
        require(op.code == "CONV_2D" and mode.activations is DType.int8)
        return op.with_inputs({1: _folded_weights(op, _padding(op)[1][0])})
    return op


def _dense(op: Operator) -> Operator:
    shape = op.weights.shape[::3]
    data = np.reshape(np.asarray(op.weights.data), shape)
    fields = {"keepNumDims": True, "fusedActivationFunction": int(op.activation)}
    fields["asymmetricQuantizeInputs"] = op.data_input.is_float
    options = Options("FullyConnectedOptions", fields)
    made = op.with_inputs({1: replace(op.weights, data=data, shape=shape, shape_signature=None)})
    return replace(made, code="FULLY_CONNECTED", options=options, version=1)


def _padding(op: Operator) -> list[tuple[int, int]]:
    """A convolution's own padding, before and after its rows and its columns."""
    require(len(shape := op.data_input.shape) == 4 and op.has_weights)
    same = op.option("padding") == SAME
    return [same_padding(op, axis, shape[1 + axis]) if same else (0, 0) for axis in (0, 1)]


def _folded_weights(op: Operator, left: int) -> Tensor:
    """The filter on folded columns, which taps of zeros fill up to whole ones."""
    x, stride, (outputs, rows, taps, channels) = (
        op.data_input,
        op.option("strideW"),
        op.weights.shape,
    )
    require(x.shape[3] == channels <= _CHANNEL_GROUP // 2 and op.macs >= _LEAST_FOLDED_MACS)
    require(stride > 1 and op.option("dilationWFactor", 1) == 1)
    require(-1 not in (x.shape_signature or ())[1:] and op.weights.data is not None)
    before = -left % stride
    columns = -(-(before + taps) // stride)
    require(columns * -(-stride * channels // _CHANNEL_GROUP) <= _MOST_GROUPS_LEFT * taps)
    zeros = (0, 0), (0, 0), (before, columns * stride - before - taps), (0, 0)
    data = np.pad(np.asarray(op.weights.data), zeros).reshape(outputs, rows, columns, -1)
    return replace(op.weights, data=data, shape=data.shape, shape_signature=None)


def _ints(values: ArrayLike) -> Tensor:
    return constant("", values, DType.int32)


def _resized(x: Tensor, name: str, sizes: tuple[int, ...]) -> Tensor:
    """A tensor with the batch and the grid of `x`."""
    signature = (-1, *sizes) if x.is_dynamic else None
    return replace(
        x, name=f"{x.name}/{name}", shape=(x.shape[0], *sizes), shape_signature=signature
    )
