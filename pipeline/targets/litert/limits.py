"""Where LiteRT's integer kernels abort, overflow or lose accuracy."""

import math
from collections.abc import Callable, Sequence

from pipeline.graph import Operator
from pipeline.graph.operator import Activation


def product(scales: Sequence[float], bits: int) -> float:
    """XNNPACK refuses a multiplier from 256 up; a 16-bit product overflows from 2 up."""
    return scales[0] * scales[1] / (128 if bits == 8 else 1)


def elementwise_product(scales: Sequence[float], bits: int) -> float:
    """The 8-bit MUL adds its zero point in 16 bits, and wraps where it should saturate."""
    return scales[0] * scales[1] * (2.01 if bits == 8 else 1)


def shifted_sum(scales: Sequence[float], bits: int) -> float:
    """The 8-bit ADD wraps as MUL does. The others abort unless they scale their sum down."""
    return sum(scales) / 127 if bits == 8 else max(scales) / 2**13


def shifted_square(scales: Sequence[float], bits: int) -> float:
    """SQUARED_DIFFERENCE shifts each input up by 7 bits, and must scale the square down."""
    return max(scales) ** 2 / 2**11


def rescaled(scales: Sequence[float], bits: int) -> float:
    """The input is shifted up by the ratio of the scales, in an int32."""
    return scales[0] / 2.0 ** (30 - bits)


def clamped(scales: Sequence[float], bits: int) -> float:
    """The kernel also counts the steps up to its clamp at 6 in an int32."""
    return max(rescaled(scales, bits), 6 / 2**30)


def sums_at_most(most: float) -> Callable[[Operator], bool]:
    """Accept operators that add up at most `most` terms, for kernels that sum in an int32."""
    return lambda op: _terms(op) <= most


def _terms(op: Operator) -> float:
    if op.code == "AVERAGE_POOL_2D":
        return float(op.option("filterHeight") * op.option("filterWidth"))
    if op.code == "BATCH_MATMUL":
        return op.macs / max(op.outputs[0].size, 1)
    return op.operands[0].size / max(op.outputs[0].size, 1)


def sums_few(op: Operator) -> bool:
    """An int32 holds the sum of 65,536 int16 values. A dynamic axis could grow past that."""
    dynamic = [(t.shape_signature or ()).count(-1) for t in (op.operands[0], op.outputs[0])]
    return _terms(op) <= 2**16 and (op.code == "AVERAGE_POOL_2D" or dynamic[0] <= dynamic[1])


def short_rows(op: Operator) -> bool:
    """The 16-bit SOFTMAX counts each element as at least exp(-10), which adds up over a row."""
    return math.prod(op.operands[0].shape[-1:]) <= 64


def by_scalar(op: Operator) -> bool:
    """DIV fails on a divisor whose integer is 0, even where that does not stand for zero."""
    divisor = op.operands[1]
    return divisor.is_constant and divisor.size == 1 and bool(divisor.values.item())


def drifts_at_most(pixels: float) -> Callable[[Operator], bool]:
    """RESIZE_BILINEAR steps through its input in 1/1024 pixels, so its error grows along a row."""

    def accepts(op: Operator) -> bool:
        corners = bool(op.option("alignCorners"))
        sizes = zip(op.operands[0].shape[1:3], op.outputs[0].shape[1:3], strict=False)
        steps = [(1024 * (old - corners) / max(new - corners, 1), new) for old, new in sizes]
        return all(abs(step - round(step)) * count <= 1024 * pixels for step, count in steps)

    return accepts


def reads_rows(op: Operator) -> bool:
    """A table can have a scale for each row only if the lookup takes whole rows of a matrix."""
    return len(op.weights.shape) == 2 and not op.option("axis")


def reads_even_rows(op: Operator) -> bool:
    return reads_rows(op) and op.weights.shape[1] % 2 == 0


def has_even_depth(op: Operator) -> bool:
    """XNNPACK takes 4-bit weights only if each row fills whole bytes."""
    return op.weights.shape[-1] % 2 == 0


def fits_float16(op: Operator) -> bool:
    """Weights that are all tiny, or that reach past 65504, are lost in float16."""
    ends = ((t.values.min(), t.values.max()) for t in map(op.input, op.matrices) if t and t.size)
    return all(1e-3 < max(-low, high) < 65504 or low == high == 0 for low, high in ends)


def plain_lstm(op: Operator) -> bool:
    """The dynamic-range kernel would need its peephole weights in int8 too."""
    return not any(map(op.input, (9, 10, 11))) and not op.option("diagonalRecurrentTensors")


def is_pointwise(op: Operator) -> bool:
    """Whether an operator is a CONV_2D that multiplies each pixel by one constant matrix."""
    if op.code != "CONV_2D" or not op.weights.is_constant or op.activation > Activation.RELU6:
        return False
    strides = op.option("strideH"), op.option("strideW")
    return op.weights.shape[1:] == (1, 1, *op.data_input.shape[3:]) and strides == (1, 1)


def is_even_pointwise(op: Operator) -> bool:
    return is_pointwise(op) and has_even_depth(op)
