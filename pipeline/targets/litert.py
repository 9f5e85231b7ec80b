"""LiteRT's integer kernels: int8, and int16 activations over int8 weights.

tests/test_kernels.py runs every row on the real kernels. The comparisons take integers too, but
have no row: they round both sides to steps of 1/256, whatever their scales.
"""

from dataclasses import replace
from typing import Any

from pipeline.graph import DType, Format
from pipeline.targets import litert_limits as limits
from pipeline.targets.rule import Rule, Tie, rows
from pipeline.targets.target import Granularity, Target


def _free(narrow: int, wide: int | None, **fields: Any) -> Rule:
    """A row, from the versions of its kernels; `wide` is None without a right 16-bit one."""
    return Rule(wide=wide is not None, versions=(narrow, wide or narrow), **fields)


def _moves(narrow: int, wide: int | None, tie: Tie = Tie.BOTH, **fields: Any) -> Rule:
    return _free(narrow, wide, tie=tie, strict=True, **fields)


_PROBABILITY = {8: (1 / 256, 0), 16: (1 / 32768, 0)}
_SUMS = {"accepts": limits.sums_at_most(2**23), "accepts_wide": limits.sums_few}
# The 16-bit LOGISTIC and TANH shift their input by up to 31 bits.
_SIGMOID = _free(2, 3, fixed=_PROBABILITY, finest_input=2e-9)

RULES = {
    "CONV_2D": _free(3, 8, int4=(8, 16), finest=limits.product),
    "DEPTHWISE_CONV_2D": _free(3, 5, int4=(8,), finest=limits.product),
    "FULLY_CONNECTED": _free(4, 11, int4=(8, 16), finest=limits.product),
    "TRANSPOSE_CONV": _free(2, 5, finest=limits.product),
    "BATCH_MATMUL": _free(2, 3, finest=limits.product, accepts=limits.sums_at_most(2**15)),
    "ADD": _free(2, 3, finest=limits.shifted_sum),
    "SUB": _free(2, 5, finest=limits.shifted_sum),
    "MUL": _free(2, 4, finest=limits.elementwise_product),
    "DIV": _free(1, 1, accepts=limits.by_scalar),
    "SQUARED_DIFFERENCE": _free(2, None, finest=limits.shifted_square),
    "MEAN": _free(2, 3, **_SUMS),
    "SUM": _free(2, 2, **_SUMS),
    **rows("ABS RELU", _free(2, 3, finest=limits.rescaled)),
    "RELU6": _free(2, 3, finest=limits.clamped),
    **rows("RELU_0_TO_1 RELU_N1_TO_1", _free(1, None, finest=limits.clamped)),
    "LEAKY_RELU": _free(1, 2, finest=limits.rescaled),
    # With a 16-bit slope, PRELU is wrong.
    **rows("ELU HARD_SWISH PRELU", _free(1, None)),
    **rows("EXP GELU SQRT", _free(2, 2)),
    # The 16-bit tables of LOG and RSQRT have 512 straight pieces, which are far off near zero.
    **rows("ARG_MAX ARG_MIN LOG RSQRT", _free(2, None)),
    **rows("RANK SHAPE", _free(1, 1)),
    "LOGISTIC": _SIGMOID,
    "TANH": replace(_SIGMOID, fixed={8: (1 / 128, 128), 16: (1 / 32768, 0)}),
    "SOFTMAX": _free(2, 3, fixed=_PROBABILITY, accepts_wide=limits.short_rows),
    "L2_NORMALIZATION": _free(2, None, fixed={8: (1 / 128, 128)}),
    "LOG_SOFTMAX": _free(2, None, fixed={8: (16 / 256, 255)}),
    "AVERAGE_POOL_2D": _moves(2, 3, Tie.FORWARD, **_SUMS),
    "RESIZE_BILINEAR": _moves(
        2,
        4,
        Tie.FORWARD,
        accepts=limits.drifts_at_most(1 / 32),
        accepts_wide=limits.drifts_at_most(1 / 1024),
    ),
    **rows("CONCATENATION PACK PADV2", _moves(2, 3, Tie.BACKWARD)),
    **rows("MAXIMUM MINIMUM", _moves(2, 4, Tie.BACKWARD)),
    "SELECT": _moves(2, 2, Tie.BACKWARD),
    "SELECT_V2": _moves(1, 1, Tie.BACKWARD),
    "DYNAMIC_UPDATE_SLICE": _moves(1, 4, Tie.BACKWARD),
    "EMBEDDING_LOOKUP": _moves(1, 1, Tie.FORWARD, table=1, by_row=True),
    "GATHER": _moves(2, 4, table=0),
    "GATHER_ND": _moves(1, 3, table=0),
    **rows("MAX_POOL_2D MIRROR_PAD PAD REDUCE_MAX REDUCE_MIN", _moves(2, 3)),
    **rows("EXPAND_DIMS RESHAPE SQUEEZE", _moves(1, 1)),
    **rows("BATCH_TO_SPACE_ND RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_BATCH_ND", _moves(2, 4)),
    **rows("DEPTH_TO_SPACE SPACE_TO_DEPTH", _moves(2, None)),
    **rows("BROADCAST_TO FILL REVERSE_V2 TILE", _moves(3, 3)),
    "STRIDED_SLICE": _moves(2, 2),
    "TRANSPOSE": _moves(2, 5),
    **rows("SPLIT UNPACK", _moves(2, 4, Tie.FORWARD)),
    "SPLIT_V": _moves(2, 2, Tie.FORWARD),
    "TOPK_V2": _moves(2, 3, Tie.FORWARD),
}

TARGET = Target(
    name="litert",
    format=Format.tflite,
    runtimes="LiteRT 2.3 or later, with or without XNNPACK",
    rules=RULES,
    weights={DType.int8: DType.int8, DType.int16: DType.int8},
    granularities=dict.fromkeys(
        (DType.int8, DType.int16), (Granularity.channel, Granularity.layer)
    ),
    borders=(DType.float32, DType.int8, DType.uint8, DType.int16),
    # The 16x8 kernels rescale sums of up to 48 bits, by at least 2**-31.
    wide_accumulator_bits=42,
)
