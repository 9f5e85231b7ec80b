"""Replaces the operators and forms that TFLM lacks or gets wrong with others of one function."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.engine.static_shapes import with_input_shapes
from pipeline.graph import DType, Grid, Model, Operator, Tensor, Trait, constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.graph.operator import Activation
from pipeline.rewrite.base import Changes, each_match
from pipeline.targets.tflm.operators import MOST_JOINED

_MOST_TRANSPOSED_AXES = 5
_CLAMPS = {"RELU_0_TO_1": (0.0, 1.0), "RELU_N1_TO_1": (-1.0, 1.0)}


def fix_sizes(model: Model) -> Model:
    """TFLM never resizes a tensor, so a dynamic batch is the one that the file stores."""
    reads_shapes = any(op.has(Trait.READS_SHAPE) for op in model.operators)
    if reads_shapes or any(tensor.is_dynamic for tensor in model.main.inputs):
        model = with_input_shapes(model, {tensor: tensor.shape for tensor in model.main.inputs})
    dynamic = [tensor for tensor in model.tensors if tensor.is_dynamic]
    return model.rewired({t: replace(t, shape_signature=None) for t in dynamic})


@each_match
def fold_ranks(_: Matcher, op: Operator) -> Changes:
    """RANK     =>     RESHAPE of a constant, which may then be an output"""
    require(op.code == "RANK")
    made, b = op.outputs[0], Builder(op.layer)
    b.reshape(constant(made.name, len(op.operands[0].shape), made.dtype), (), into=made)
    return {op: b.operators}


@each_match
def clamps_to_bounds(_: Matcher, op: Operator) -> Changes:
    """RELU_0_TO_1 or RELU_N1_TO_1     =>     MAXIMUM -> MINIMUM"""
    require(op.code in _CLAMPS)
    (low, high), b = _CLAMPS[op.code], Builder(op.layer)
    b.map("MINIMUM", b.map("MAXIMUM", op.operands[0], low), high, into=op.outputs[0])
    return {op: b.operators}


@each_match
def arithmetic_to_products(_: Matcher, op: Operator) -> Changes:
    """SQUARE, NEG, or DIV by a constant     =>     MUL, which has kernels of both widths"""
    require(op.code in ("SQUARE", "NEG", "DIV") and op.outputs[0].is_float)
    x, other, b = op.operands[0], op.operands[-1], Builder(op.layer)
    if op.code == "DIV":
        require(other.is_constant and np.abs(other.values).min() > 1e-30)
        other = constant(other.name, 1 / other.values)
    inputs = x, constant("", -1.0) if op.code == "NEG" else other
    b.add("MUL", inputs, op.outputs[0], fusedActivationFunction=int(op.activation))
    return {op: b.operators}


@each_match
def selects_to_v2(_: Matcher, op: Operator) -> Changes:
    """SELECT     =>     SELECT_V2, which lines a shorter condition up with the last axes"""
    require(op.code == "SELECT")
    (condition, *values), made, b = op.operands, op.outputs[0], Builder(op.layer)
    if missing := len(made.shape) - len(condition.shape):
        shape = condition.shape + (1,) * missing
        condition = b.reshape(condition, shape, Tensor(f"{made.name}/rows", DType.bool, shape))
    b.add("SELECT_V2", (condition, *values), made)
    return {op: b.operators}


@each_match
def ordered_gathers_to_reshapes(_: Matcher, op: Operator) -> Changes:
    """GATHER_ND of each value in order, as in PyTorch's attention masks     =>     RESHAPE"""
    require(op.code == "GATHER_ND" and op.operands[1].is_constant and op.operands[1].size)
    (x, indices), y, b = op.operands, op.outputs[0], Builder(op.layer)
    rows = indices.values.reshape(-1, indices.shape[-1])
    require(y.size == x.size and np.array_equal(rows, [*np.ndindex(x.shape[: rows.shape[1]])]))
    b.reshape(x, y.shape, into=y)
    return {op: b.operators}


@each_match
def tiles_to_joins(_: Matcher, op: Operator) -> Changes:
    """TILE     =>     a CONCATENATION for each axis that is repeated"""
    require(op.code == "TILE" and op.operands[1].is_constant and op.outputs[0].size)
    x, b = op.operands[0], Builder(op.layer)
    for axis, count in enumerate(op.operands[1].values.tolist()):
        x = _joined(b, [x] * count, axis)
    b.reshape(x, x.shape, into=op.outputs[0])
    return {op: b.operators}


@each_match
def split_long_joins(_: Matcher, op: Operator) -> Changes:
    """CONCATENATION of more than 10 tensors     =>     a tree of them"""
    require(op.code == "CONCATENATION" and len(op.operands) > MOST_JOINED)
    require(op.activation is Activation.NONE)
    b = Builder(op.layer)
    _joined(b, op.operands, op.option("axis", 0), into=op.outputs[0])
    return {op: b.operators}


def _joined(b: Builder, parts: Sequence[Tensor], axis: int, into: Tensor | None = None) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    size = math.ceil(len(parts) / MOST_JOINED)
    groups = [tuple(parts[at : at + size]) for at in range(0, len(parts), size)]
    made = {group: _joined(b, group, axis) for group in dict.fromkeys(groups)}
    return _typed(b, b.concatenate([made[group] for group in groups], axis, into), parts[0].dtype)


def _typed(b: Builder, made: Tensor, dtype: DType) -> Tensor:
    """Give the output of the last operator a type other than the builder's float32."""
    made = made if made.dtype is dtype else replace(made, dtype=dtype)
    b.operators[-1] = replace(b.operators[-1], outputs=(made,))
    return made


@each_match
def split_deep_transposes(_: Matcher, op: Operator) -> Changes:
    """TRANSPOSE of more than 5 axes     =>     some of 4, each of which moves one axis forward"""
    require(op.code == "TRANSPOSE" and op.operands[1].is_constant)
    x, b = op.operands[0], Builder(op.layer)
    require(len(sizes := x.shape) > _MOST_TRANSPOSED_AXES)
    wanted = [axis for axis in op.operands[1].values % len(sizes) if sizes[axis] > 1]
    order, swap = sorted(wanted), constant("", [0, 2, 1, 3], DType.int32)
    for place, axis in enumerate(wanted):
        if (at := order.index(axis)) > place:
            runs = order[:place], order[place:at], [axis], order[at + 1 :]
            shape = np.array([math.prod(sizes[i] for i in run) for run in runs])
            inputs = _typed(b, b.reshape(x, shape.tolist()), x.dtype), swap
            x = _typed(b, b.add("TRANSPOSE", inputs, shape[swap.values].tolist()), x.dtype)
            order.insert(place, order.pop(at))
    b.reshape(x, op.outputs[0].shape, into=op.outputs[0])
    return {op: b.operators}


@each_match
def pad_before_batching(_: Matcher, op: Operator) -> Changes:
    """SPACE_TO_BATCH_ND that pads     =>     PAD -> SPACE_TO_BATCH_ND

    TFLM's kernel never sets the value that it pads with.
    """
    require(op.code == "SPACE_TO_BATCH_ND" and op.operands[2].is_constant)
    x, amounts, b = op.operands[0], op.operands[2].values, Builder(op.layer)
    require(amounts.any())
    edges = np.pad(amounts, ((1, len(x.shape) - len(amounts) - 1), (0, 0)))
    inputs = x, constant("", edges, DType.int32)
    padded = _typed(b, b.add("PAD", inputs, (edges.sum(1) + x.shape).tolist()), x.dtype)
    plain = op.with_inputs({0: padded, 2: constant("", 0 * amounts, DType.int32)})
    return {op: [*b.operators, plain]}


@each_match
def unsigned_through_int8(_: Matcher, op: Operator) -> Changes:
    """QUANTIZE between uint8 and a type other than int8     =>     two, with int8 between them"""
    require(op.code == "QUANTIZE")
    x, y = op.operands[0], op.outputs[0]
    require(DType.uint8 in (x.dtype, y.dtype) and DType.int8 not in (x.dtype, y.dtype))
    unsigned = x if x.dtype is DType.uint8 else y
    assert unsigned.grid is not None
    grid = Grid.of(DType.int8, unsigned.grid.scale, unsigned.grid.zero_point - 128)
    signed = unsigned.like(f"{unsigned.name}_int8", DType.int8, grid)
    return {op: [replace(op, outputs=(signed,)), replace(op, inputs=(signed,))]}


@each_match
def drop_flattening(match: Matcher, op: Operator) -> Changes:
    """RESHAPE -> FULLY_CONNECTED     =>     FULLY_CONNECTED, which flattens its input anyway"""
    require(op.code == "FULLY_CONNECTED" and len(op.outputs[0].shape) == 2)
    reshape = match.producer(op.data_input, "RESHAPE", "SQUEEZE")
    x = reshape.operands[0]
    require(match.sole_reader(op.data_input) and x.grid == op.data_input.grid)
    require(all(tensor.is_constant for tensor in reshape.operands[1:]) and x.shape)
    flattening = op.with_options(keepNumDims=False) if op.options else op
    return {reshape: [], op: [flattening.with_inputs({0: x})]}
