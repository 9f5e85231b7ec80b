"""Merges neighbouring operators, which spares a rounding and leaves the function as it is."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.analysis.range_clamping import MASK_FACTOR
from pipeline.analysis.weights import sole_users
from pipeline.graph import DType, Model, Operator, Options, Trait, constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require, with_constant
from pipeline.graph.operator import Activation
from pipeline.graph.ops import CONVOLUTIONS, SAME, VALID
from pipeline.rewrite.base import Changes, each_match
from pipeline.rewrite.scaling import rescaled


@each_match
def fuse_activations(match: Matcher, op: Operator) -> Changes:
    """CONV -> RELU     =>     CONV with a fused RELU"""
    require(op.has(Trait.FUSES) and op.options and op.activation is Activation.NONE)
    require(op.outputs[0].is_float)
    relu = match.sole_reader(op.outputs[0], "RELU", "RELU6", "RELU_N1_TO_1")
    fused = op.with_options(fusedActivationFunction=int(Activation[relu.code]))
    return {op: [replace(fused, outputs=relu.outputs)], relu: []}


@each_match
def fuse_hard_swishes(match: Matcher, op: Operator) -> Changes:
    """x * RELU6(x + 3) / 6, with the division before or after the product     =>     HARD_SWISH"""
    require(op.code == "ADD" and op.outputs[0].is_float)
    (x, three), chain = with_constant(op), [op]
    require(three.size == 1 and three.values.item() == 3 and op.outputs[0].shape == x.shape)
    if op.activation is not Activation.RELU6:
        require(not op.activation)
        chain.append(match.sole_reader(op.outputs[0], "RELU6"))
    for _ in range(2):
        chain.append(match.sole_reader(chain[-1].outputs[0], "MUL", "DIV"))
    product, scaling = sorted(chain[-2:], key=lambda other: x not in other.operands)
    require(
        product.code == "MUL" and x in product.operands and chain[-1].outputs[0].shape == x.shape
    )
    require(not product.activation and not scaling.activation)
    six = with_constant(scaling)[1]
    require(six.size == 1 and (scaling.code == "MUL" or six is scaling.operands[1]))
    require(np.isclose(six.values.item(), 6 if scaling.code == "DIV" else 1 / 6, rtol=1e-6, atol=0))
    fused = Operator("HARD_SWISH", (x,), chain[-1].outputs, layer=chain[-1].layer)
    return {**dict.fromkeys(chain[:-1], ()), chain[-1]: [fused]}


@each_match
def divisions_to_products(_: Matcher, op: Operator) -> Changes:
    """DIV by a constant     =>     MUL by its reciprocal, for which more runtimes have integers"""
    require(op.code == "DIV" and op.outputs[0].is_float)
    x, divisor = with_constant(op)
    sizes = np.abs(divisor.values)
    # Rounding would lose the small reciprocals of unlike divisors.
    require(x is op.operands[0] and sizes.size and 1e-30 < sizes.min() == sizes.max() < 1e30)
    options = Options("MulOptions", {"fusedActivationFunction": int(op.activation)})
    inputs = x, constant(divisor.name, 1 / divisor.values)
    return {op: [replace(op, code="MUL", inputs=inputs, options=options, version=1)]}


@each_match
def global_pools_to_means(_: Matcher, op: Operator) -> Changes:
    """AVERAGE_POOL_2D over everything     =>     MEAN, which has a grid of its own"""
    require(op.code == "AVERAGE_POOL_2D" and op.activation is Activation.NONE)
    x, window = op.operands[0], (op.option("filterHeight"), op.option("filterWidth"))
    require(x.is_float and (x.shape_signature or x.shape)[1:3] == window)
    require(op.outputs[0].shape[1:3] == (1, 1))
    inputs = x, constant(f"{op.name}_axes", [1, 2], DType.int32)
    options = Options("ReducerOptions", {"keepDims": True})
    return {op: [replace(op, code="MEAN", inputs=inputs, options=options, version=1)]}


def fold_channel_constants(model: Model) -> Model:
    """CONV -> MUL c -> ADD d     =>     CONV with its weights times c, and its bias times c plus d

    That is what a batch normalization is at inference. Each pass folds one step.
    """
    return each_match(partial(_folded, sole_users(model)))(model)


def _folded(own: set[Operator], match: Matcher, op: Operator) -> Changes:
    require(op in own and op.activation is Activation.NONE)
    after = match.sole_reader(op.outputs[0], "MUL", "ADD", "SUB", "DIV")
    x, fixed = with_constant(after)
    channels = op.weights.shape[op.channel_axis]
    require(after.outputs[0].shape == x.shape and x.shape[-1:] == (channels,))
    require(fixed.size == 1 or fixed.shape[-1] == fixed.size == channels)
    require(after.code in ("MUL", "ADD") or after.operands[0] is x)
    require(after.activation < Activation.TANH)
    values = np.resize(fixed.values, channels)
    # A mask must stay where range clamping can see it.
    require(np.abs(values).max() < MASK_FACTOR and (after.code != "DIV" or values.all()))
    if after.code in ("MUL", "DIV"):
        merged = rescaled(op, None, values if after.code == "MUL" else 1 / values)
    else:
        values = values if after.code == "ADD" else -values
        bias = values + (op.bias.values.reshape(-1) if op.bias else 0)
        merged = op.with_weights(None, constant((op.bias or fixed).name, bias))
    if after.activation:  # `fuse_activations` takes it into the operators that can have one.
        relu = Operator(after.activation.name, (x,), after.outputs, layer=after.layer)
        return {op: [merged], after: [relu]}
    return {op: [replace(merged, outputs=after.outputs)], after: []}


@each_match
def merge_pads(match: Matcher, op: Operator) -> Changes:
    """PAD -> CONV without padding     =>     CONV with SAME padding, if that pads as much"""
    pad = spatial_pad(match, op)
    x, amounts = with_constant(pad)
    require(-1 not in (x.shape_signature or ())[1:3])
    same = [(0, 0), same_padding(op, 0, x.shape[1]), same_padding(op, 1, x.shape[2]), (0, 0)]
    require(np.array_equal(amounts.values, same))
    return {pad: [], op: [op.with_inputs({0: x}).with_options(padding=SAME)]}


def spatial_pad(match: Matcher, op: Operator) -> Operator:
    """Match the PAD of height and width that a convolution has in place of its own padding."""
    require(op.code in CONVOLUTIONS and op.option("padding") == VALID)
    pad = match.producer(op.data_input, "PAD")
    amounts = with_constant(pad)[1].values
    require(match.sole_reader(op.data_input) and amounts.shape == (4, 2))
    require(not amounts[[0, 3]].any())
    return pad


def same_padding(op: Operator, axis: int, size: int) -> tuple[int, int]:
    """What SAME padding adds before and after an input's height (axis 0) or width (axis 1)."""
    stride, letter = op.option(f"stride{'HW'[axis]}"), "HW"[axis]
    reach = (op.weights.shape[1 + axis] - 1) * op.option(f"dilation{letter}Factor", 1) + 1
    total = max((-(-size // stride) - 1) * stride + reach - size, 0)
    return total // 2, total - total // 2


@each_match
def matmuls_to_fully_connected(_: Matcher, op: Operator) -> Changes:
    """BATCH_MATMUL by a constant matrix     =>     FULLY_CONNECTED, which has a scale a channel"""
    require(op.code == "BATCH_MATMUL" and op.has_weights and not op.option("adjX"))
    x, matrix = op.operands
    require(x.is_float and matrix.is_float and not x.is_constant)
    require(math.prod(matrix.shape[:-2]) == 1 and 2 <= len(matrix.shape) <= len(x.shape))
    rows = matrix.values.reshape(matrix.shape[-2:])
    weights = constant(matrix.name, rows if op.option("adjY") else rows.T.copy())
    b = Builder(op.layer)
    b.add(
        "FULLY_CONNECTED",
        (x, weights, None),
        op.outputs[0],
        "FullyConnectedOptions",
        keepNumDims=True,
    )
    return {op: b.operators}
