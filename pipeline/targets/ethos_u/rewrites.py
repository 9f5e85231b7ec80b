"""Puts operators into the forms that an Ethos-U runs, with the same function."""

import math

import numpy as np

from pipeline.graph import DType, Operator, constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.rewrite.base import Changes, each_match
from pipeline.targets.litert.rewrites import with_folded_columns


@each_match
def reshape_means(_: Matcher, op: Operator) -> Changes:
    """MEAN over the last axis, or over a batch     =>     one on [1, before, reduced, after]

    The NPU averages over the last axis only if one of the last three has the size 1, and it
    takes no batch.
    """
    require(op.code == "MEAN" and op.operands[1].is_constant and op.outputs[0].is_float)
    x, b = op.operands[0], Builder(op.layer)
    axes = sorted({int(axis) % len(x.shape) for axis in op.operands[1].values.ravel()})
    require(axes and axes == list(range(axes[0], axes[-1] + 1)))
    deep = axes[-1] == len(x.shape) - 1 and len(x.shape) > 2 and 1 not in x.shape[-3:]
    require(deep or math.prod(x.shape[:-3]) > 1)
    runs = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]
    mean = b.reduce("MEAN", b.reshape(x, [1, *map(math.prod, runs)]), [2], keep=True)
    b.reshape(mean, op.outputs[0].shape, into=op.outputs[0])
    return {op: b.operators}


@each_match
def blocks_to_transposes(_: Matcher, op: Operator) -> Changes:
    """DEPTH_TO_SPACE or SPACE_TO_DEPTH     =>     RESHAPE -> TRANSPOSE -> RESHAPE"""
    require(op.code in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH") and op.outputs[0].is_float)
    x, y, size, b = op.operands[0], op.outputs[0], op.option("blockSize"), Builder(op.layer)
    batch, height, width, depth = (x if op.code == "DEPTH_TO_SPACE" else y).shape
    deep, flat = ([batch * height, *pair, depth // size] for pair in ((width, size), (size, width)))
    before, after = (deep, flat) if op.code == "DEPTH_TO_SPACE" else (flat, deep)
    inputs = b.reshape(x, before), constant("", [0, 2, 1, 3], DType.int32)
    b.reshape(b.add("TRANSPOSE", inputs, after), y.shape, into=y)
    return {op: b.operators}


@each_match
def channel_pads_to_convs(_: Matcher, op: Operator) -> Changes:
    """PAD of the channels alone     =>     1x1 CONV_2D that copies them

    The NPU stores channels in bricks of 16, and is slow to fill a part of one.
    """
    require(op.code == "PAD" and op.operands[1].is_constant and op.outputs[0].is_float)
    x, y, amounts, b = op.operands[0], op.outputs[0], op.operands[1].values, Builder(op.layer)
    require(len(x.shape) == 4 and not amounts[:3].any() and x.size and not x.is_constant)
    copying = np.eye(y.shape[3], x.shape[3], -amounts[3, 0])[:, None, None]
    inputs = x, constant(f"{op.name}_weights", copying), None
    b.add("CONV_2D", inputs, y, "Conv2DOptions", strideH=1, strideW=1)
    return {op: b.operators}


@each_match
def fold_wide_columns(match: Matcher, op: Operator) -> Changes:
    """int16 CONV_2D with a stride, on few channels     =>     RESHAPE -> CONV_2D with fewer taps

    The NPU reads channels in groups of 8, as XNNPACK does. In 8 bits this form gains nothing there.
    """
    require(op.code == "CONV_2D" and op.data_input.dtype is DType.int16)
    return with_folded_columns(match, op)
