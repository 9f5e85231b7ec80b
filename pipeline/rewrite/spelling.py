"""Spells operators with others of the same function, for runtimes that lack or misread them."""

import math
from dataclasses import replace
from itertools import accumulate

import numpy as np

from pipeline.graph import Operator, Options, Tensor, Trait, constant
from pipeline.graph.arithmetic import activation_grid, round_constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.graph.operator import Activation
from pipeline.graph.tensor import stored
from pipeline.rewrite.base import Changes, each_match
from pipeline.rewrite.circle_ops import LOWERINGS


@each_match
def lookups_to_gathers(_: Matcher, op: Operator) -> Changes:
    """EMBEDDING_LOOKUP     =>     GATHER on the first axis"""
    require(op.code == "EMBEDDING_LOOKUP" and op.weights.dtype is op.outputs[0].dtype)
    options = Options("GatherOptions", {"axis": 0})
    return {op: [replace(op, code="GATHER", inputs=op.inputs[::-1], options=options, version=1)]}


@each_match
def spell_out_hard_swishes(_: Matcher, op: Operator) -> Changes:
    """HARD_SWISH, in float or in 8 bits     =>     x * RELU6(x + 3) / 6"""
    require(op.code == "HARD_SWISH")
    x, y, b = op.operands[0], op.outputs[0], Builder(op.layer)
    gate, product = y.like(f"{y.name}/gate"), y.like(f"{y.name}/product")
    three, sixth = constant(f"{y.name}/three", 3), constant(f"{y.name}/sixth", 1 / 6)
    if grid := y.grid if y.is_quantized else None:
        # The product has the output's integers, so the division rounds nothing.
        product = product.like(product.name, y.dtype, replace(grid, scale=6 * grid.scale))
        gate = gate.like(gate.name, y.dtype, activation_grid((0, 6), y.dtype))
        three, sixth = (
            stored(t, *round_constant(t.values, y.dtype, None, centred=False)[:2])
            for t in (three, sixth)
        )
    b.add("ADD", [x, three], gate, fusedActivationFunction=int(Activation.RELU6))
    b.map("MUL", b.map("MUL", x, gate, into=product), sixth, into=y)
    return {op: b.operators}


@each_match
def ungroup_convs(_: Matcher, op: Operator) -> Changes:
    """CONV_2D with groups     =>     SPLIT -> a CONV_2D for each group -> CONCATENATION"""
    require(op.code == "CONV_2D" and op.has_weights and (not op.bias or op.bias.is_constant))
    x, y, b = op.data_input, op.outputs[0], Builder(op.layer)
    require(len(x.shape) == 4 and (groups := x.shape[3] // op.weights.shape[3]) > 1)
    biases = np.split(np.resize(op.bias.values if op.bias else 0, y.shape[3]), groups)
    parts = []
    for at, part in enumerate(b.split(x, 3, groups)):
        weights = constant(f"{op.weights.name}/{at}", np.split(op.weights.values, groups)[at])
        parts.append(Tensor(f"{y.name}/{at}", y.dtype, (*y.shape[:3], y.shape[3] // groups)))
        inputs = part, weights, constant(f"{op.name}_bias/{at}", biases[at])
        b.operators.append(replace(op, inputs=inputs, outputs=(parts[-1],), version=1))
    b.concatenate(parts, 3, into=y)
    return {op: b.operators}


@each_match
def uneven_splits_to_slices(_: Matcher, op: Operator) -> Changes:
    """SPLIT_V     =>     a SLICE for each part"""
    require(op.code == "SPLIT_V" and op.operands[2].is_constant)
    x, b = op.operands[0], Builder(op.layer)
    along = np.arange(len(x.shape)) == op.operands[2].values.item() % len(x.shape)
    require(np.array(x.shape_signature or x.shape)[along] > 0)
    sizes = [part.shape[along.argmax()] for part in op.outputs]
    for part, start, size in zip(op.outputs, accumulate(sizes, initial=0), sizes, strict=False):
        b.slice(x, along * start, np.where(along, size, -1), into=part)
    return {op: b.operators}


@each_match
def flatten_slices(_: Matcher, op: Operator) -> Changes:
    """SLICE of more than 4 dimensions     =>     RESHAPE -> SLICE of 3, for each cut axis"""
    require(op.code == "SLICE" and len(op.operands[0].shape) > 4 and op.operands[1].is_constant)
    x, y, b = op.operands[0], op.outputs[0], Builder(op.layer)
    require(op.operands[2].is_constant and -1 not in (x.shape_signature or ())[1:])
    require(not x.is_dynamic or op.operands[2].values[0] == -1)
    shape = x.shape
    for axis, start in enumerate(op.operands[1].values):
        if y.shape[axis] != shape[axis]:
            rows = b.reshape(x, [-1, shape[axis], math.prod(shape[axis + 1 :])])
            x = b.slice(rows, [0, start, 0], [-1, y.shape[axis], -1])
    b.reshape(x, y.shape_signature or y.shape, into=y)
    return {op: b.operators}


@each_match
def keep_reduced_axes(_: Matcher, op: Operator) -> Changes:
    """A reduction that drops some of 4 axes     =>     one that keeps them -> SQUEEZE"""
    require(op.has(Trait.REDUCES) and op.operands[1].is_constant and op.outputs[0].is_float)
    x, y, b = op.operands[0], op.outputs[0], Builder(op.layer)
    require(len(x.shape) == 4 and len(y.shape) in (2, 3))
    axes = sorted({int(axis) % 4 for axis in op.operands[1].values.ravel()})
    require(axes not in ([1, 2], [3]))
    kept = b.reduce(op.code, x, axes, keep=True)
    b.add("SQUEEZE", [kept], y, "SqueezeOptions", squeezeDims=axes)
    return {op: b.operators}


@each_match
def unfuse_rare_activations(_: Matcher, op: Operator) -> Changes:
    """A fused TANH, or any activation of a CONCATENATION     =>     an operator of its own"""
    fuses = op.has(Trait.FUSES) and op.activation is Activation.TANH
    require(fuses or (op.code == "CONCATENATION" and op.activation))
    linear = op.outputs[0].like(f"{op.name}/linear")
    b = Builder(op.layer)
    b.operators.append(replace(op.with_options(fusedActivationFunction=0), outputs=(linear,)))
    b.map(op.activation.name, linear, into=op.outputs[0])
    return {op: b.operators}


@each_match
def spell_out_ropes(_: Matcher, op: Operator) -> Changes:
    """ROPE with GPT-J pairs or a table row for each position     =>     products and a sum"""
    require(op.code == "ROPE" and (op.option("mode") or math.prod(op.operands[1].shape[:-1]) > 1))
    LOWERINGS["ROPE"](b := Builder(op.layer), op)
    return {op: b.operators}
