"""LiteRT's integer kernels: int8, and int16 activations over int8 weights."""

from collections.abc import Sequence

from pipeline.graph import DType, Format
from pipeline.targets.rule import Rule, Tie
from pipeline.targets.target import Granularity, Target


def _product(scales: Sequence[float], bits: int) -> float:
    """XNNPACK refuses a multiplier from 256 up; a 16-bit product overflows from 2 up."""
    return scales[0] * scales[1] / (128 if bits == 8 else 1)


def _sum(scales: Sequence[float], bits: int) -> float:
    """ADD and SUB abort unless they scale their shifted sum down."""
    return max(scales) / 2**13


def _moves(narrow: int, wide: int | None, tie: Tie = Tie.BOTH) -> Rule:
    return Rule(tie, strict=True, wide=wide is not None, versions=(narrow, wide or narrow))


def _free(narrow: int, wide: int | None) -> Rule:
    return Rule(wide=wide is not None, versions=(narrow, wide or narrow))


RULES = {
    "CONV_2D": Rule(int4=(8, 16), finest=_product, versions=(3, 4)),
    "DEPTHWISE_CONV_2D": Rule(int4=(8,), finest=_product, versions=(3, 5)),
    "FULLY_CONNECTED": Rule(int4=(8, 16), finest=_product, versions=(5, 7)),
    "TRANSPOSE_CONV": Rule(finest=_product, versions=(3, 5)),
    "BATCH_MATMUL": Rule(finest=_product, versions=(2, 3)),
    "MUL": Rule(finest=_product, versions=(3, 4)),
    "ADD": Rule(finest=_sum, versions=(2, 3)),
    "SUB": Rule(finest=_sum, versions=(3, 5)),
    "ABS": _free(2, 3),
    "ARG_MAX": _free(2, None),
    "ARG_MIN": _free(2, None),
    "EXP": _free(2, 2),
    "GELU": _free(2, 3),
    "HARD_SWISH": _free(1, None),
    "LEAKY_RELU": _free(2, 2),
    "MEAN": _free(2, 3),
    "PRELU": _free(1, 1),
    "RELU": _free(2, 3),
    "RELU6": _free(2, 3),
    "RSQRT": _free(2, None),
    "SHAPE": _free(1, 1),
    "SQUARED_DIFFERENCE": _free(2, None),
    "SUM": _free(2, 2),
    "LOGISTIC": Rule(fixed={8: (1 / 256, 0), 16: (1 / 32768, 0)}, versions=(2, 3)),
    "SOFTMAX": Rule(fixed={8: (1 / 256, 0), 16: (1 / 32768, 0)}, versions=(2, 3)),
    "TANH": Rule(fixed={8: (1 / 128, 128), 16: (1 / 32768, 0)}, versions=(2, 3)),
    "L2_NORMALIZATION": Rule(fixed={8: (1 / 128, 128)}, wide=False, versions=(2, 2)),
    "LOG_SOFTMAX": Rule(fixed={8: (16 / 256, 255)}, wide=False, versions=(2, 2)),
    "AVERAGE_POOL_2D": _moves(2, 3, Tie.FORWARD),
    "RESIZE_BILINEAR": _moves(3, 3, Tie.FORWARD),
    "CONCATENATION": _moves(2, 3, Tie.BACKWARD),
    "MAXIMUM": _moves(3, 4, Tie.BACKWARD),
    "MINIMUM": _moves(3, 4, Tie.BACKWARD),
    "PACK": _moves(2, 3, Tie.BACKWARD),
    "PADV2": _moves(2, 3, Tie.BACKWARD),
    "SELECT_V2": _moves(1, 1, Tie.BACKWARD),
    "EMBEDDING_LOOKUP": _moves(3, None, Tie.FORWARD),
    "GATHER": _moves(2, 4),
    "MAX_POOL_2D": _moves(2, 3),
    "PAD": _moves(2, 3),
    "RESHAPE": _moves(1, 1),
    "SLICE": _moves(2, 4),
    "SQUEEZE": _moves(1, 1),
    "STRIDED_SLICE": _moves(2, 2),
    "TRANSPOSE": _moves(2, 5),
    "SPLIT": _moves(2, 2, Tie.FORWARD),
    "UNPACK": _moves(2, 4, Tie.FORWARD),
}

TARGET = Target(
    name="litert",
    format=Format.tflite,
    runtimes="LiteRT 2.1.6 or later, with or without XNNPACK",
    rules=RULES,
    weights={DType.int8: DType.int8, DType.int16: DType.int8},
    granularities=dict.fromkeys(
        (DType.int8, DType.int16), (Granularity.channel, Granularity.layer)
    ),
    borders=(DType.float32, DType.int8, DType.uint8, DType.int16),
    # The 16x8 kernels rescale sums of up to 48 bits, by at least 2**-31.
    wide_accumulator_bits=42,
)
