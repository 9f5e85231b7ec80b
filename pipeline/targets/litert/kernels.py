"""LiteRT's kernels, by operator and mode.

tests/pipeline/targets/test_kernels.py runs every row on the real kernels. The comparisons take
integers too, but have no row: they round both sides to steps of 1/256, whatever their scales.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pipeline.graph import DType, Mode, Operator, Options
from pipeline.graph.mode import BLOCKS, UINT8, Compute, in_blocks, weights_only
from pipeline.graph.ops import CONVOLUTIONS
from pipeline.targets.blocks import rows_divide
from pipeline.targets.kernel import Kernel, Tie, merged, rows
from pipeline.targets.litert import limits

INT8, INT16 = Mode(DType.int8, DType.int8), Mode(DType.int16, DType.int8)
INT8_W4, INT16_W4 = (mode._replace(weights=DType.int4) for mode in (INT8, INT16))
WEIGHTS16, WEIGHTS8, WEIGHTS4 = map(weights_only, (DType.float16, DType.int8, DType.int4))
DYNAMIC8, DYNAMIC4 = (weights_only(t, Compute.dynamic) for t in (DType.int8, DType.int4))
BLOCKWISE = tuple(in_blocks(DType.int4, size.block) for size in BLOCKS)

Row = dict[Mode, Kernel]


def _row(narrow: int, wide: int | None, at_16: Mapping[str, Any] = {}, **fields: Any) -> Row:
    """Make a row from the versions of its 8-bit and 16-bit kernel. `at_16` overrides fields."""
    row = {INT8: Kernel(narrow, **fields)}
    return row | {INT16: Kernel(wide, **{**fields, **at_16})} if wide else row


def _tied(narrow: int, wide: int | None, tie: Tie = Tie.BOTH, **fields: Any) -> Row:
    return _row(narrow, wide, tie=tie, strict=True, **fields)


def _weighted(versions: Mapping[Mode, int]) -> Row:
    """Make a weighted operator's row. At 16 bits it needs a bias, or its sums overflow."""
    wide = Kernel(finest=limits.product, needs_bias=True, adjust=_with_int64_bias)
    kinds = {8: Kernel(finest=limits.product), 16: wide, 32: Kernel(adjust=_with_asymmetric_input)}
    return {mode: replace(kinds[mode.activations.bits], version=v) for mode, v in versions.items()}


def _with_int64_bias(op: Operator) -> Operator:
    return op.with_options(quantizedBiasType=DType.int64) if op.options else op


def _with_asymmetric_input(op: Operator) -> Operator:
    """The built-in dynamic-range kernel then rounds its input as XNNPACK's does."""
    has_option = op.code not in CONVOLUTIONS and op.options
    return op.with_options(asymmetricQuantizeInputs=True) if has_option else op


def _any_scale(op: Operator) -> Operator:
    """By default the 16-bit ADD and SUB take only scales that are powers of two."""
    options = op.options or Options(f"{op.info.options}Options")
    return replace(op, options=options).with_options(potScaleInt16=False)


_PROBABILITY = {8: (1 / 256, 0), 16: (1 / 32768, 0)}
_SUMS: dict[str, Any] = {
    "accepts": limits.sums_at_most(2**23),
    "at_16": {"accepts": limits.sums_few},
}
# The 16-bit LOGISTIC and TANH shift their input by up to 31 bits.
_SHIFTED = {"finest_input": 2e-9}

_ROWS = {
    "CONV_2D": _weighted({INT8: 3, INT16: 8, INT8_W4: 7, INT16_W4: 8, DYNAMIC8: 5, DYNAMIC4: 7}),
    "DEPTHWISE_CONV_2D": _weighted({INT8: 3, INT16: 5, INT8_W4: 7, DYNAMIC8: 6}),
    "FULLY_CONNECTED": _weighted(
        {INT8: 4, INT16: 11, INT8_W4: 10, INT16_W4: 13, DYNAMIC8: 12, DYNAMIC4: 12}
    ),
    "TRANSPOSE_CONV": _weighted({INT8: 2, INT16: 5}),
    "BATCH_MATMUL": _row(2, 3, finest=limits.product, accepts=limits.sums_at_most(2**15)),
    "ADD": _row(2, 3, {"adjust": _any_scale}, finest=limits.shifted_sum),
    "SUB": _row(2, 5, {"adjust": _any_scale}, finest=limits.shifted_sum),
    "MUL": _row(2, 4, finest=limits.elementwise_product),
    "DIV": _row(1, 1, accepts=limits.by_scalar),
    "SQUARED_DIFFERENCE": _row(2, None, finest=limits.shifted_square),
    "MEAN": _row(2, 3, **_SUMS),
    "SUM": _row(2, 2, **_SUMS),
    "ABS RELU": _row(2, 3, finest=limits.rescaled),
    "RELU6": _row(2, 3, finest=limits.clamped),
    "RELU_0_TO_1 RELU_N1_TO_1": _row(1, None, finest=limits.clamped),
    "LEAKY_RELU": _row(1, 2, finest=limits.rescaled),
    # With a 16-bit slope, PRELU is wrong.
    "ELU HARD_SWISH PRELU": _row(1, None),
    "EXP GELU SQRT": _row(2, 2),
    # The 16-bit tables of LOG and RSQRT have 512 straight pieces, which are far off near zero.
    "ARG_MAX ARG_MIN LOG RSQRT": _row(2, None),
    "RANK SHAPE": _row(1, 1),
    "LOGISTIC": _row(2, 3, _SHIFTED, fixed=_PROBABILITY),
    "TANH": _row(2, 3, _SHIFTED, fixed={8: (1 / 128, 128), 16: (1 / 32768, 0)}),
    "SOFTMAX": _row(2, 3, {"accepts": limits.short_rows}, fixed=_PROBABILITY),
    "L2_NORMALIZATION": _row(2, None, fixed={8: (1 / 128, 128)}),
    "LOG_SOFTMAX": _row(2, None, fixed={8: (16 / 256, 255)}),
    "AVERAGE_POOL_2D": _tied(2, 3, Tie.FORWARD, **_SUMS),
    "RESIZE_BILINEAR": _tied(
        2,
        4,
        Tie.FORWARD,
        accepts=limits.drifts_at_most(1 / 32),
        at_16={"accepts": limits.drifts_at_most(1 / 1024)},
    ),
    "CONCATENATION PACK PADV2": _tied(2, 3, Tie.BACKWARD),
    "MAXIMUM MINIMUM": _tied(2, 4, Tie.BACKWARD),
    "SELECT": _tied(2, 2, Tie.BACKWARD),
    "SELECT_V2": _tied(1, 1, Tie.BACKWARD),
    "DYNAMIC_UPDATE_SLICE": _tied(1, 4, Tie.BACKWARD),
    "EMBEDDING_LOOKUP": _tied(1, 1, Tie.FORWARD, narrow_table=True, by_row=True),
    "GATHER": _tied(2, 4, narrow_table=True),
    "GATHER_ND": _tied(1, 3, narrow_table=True),
    "MAX_POOL_2D MIRROR_PAD PAD REDUCE_MAX REDUCE_MIN": _tied(2, 3),
    "EXPAND_DIMS RESHAPE SQUEEZE": _tied(1, 1),
    "BATCH_TO_SPACE_ND RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_BATCH_ND": _tied(2, 4),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH": _tied(2, None),
    "BROADCAST_TO FILL REVERSE_V2 TILE": _tied(3, 3),
    "STRIDED_SLICE": _tied(2, 2),
    "TRANSPOSE": _tied(2, 5),
    "SPLIT UNPACK": _tied(2, 4, Tie.FORWARD),
    "SPLIT_V": _tied(2, 2, Tie.FORWARD),
    "TOPK_V2": _tied(2, 3, Tie.FORWARD),
}
_COMPUTING = {code: row for codes, row in _ROWS.items() for code in codes.split()}

_LSTMS = "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM"
_RNNS = "RNN UNIDIRECTIONAL_SEQUENCE_RNN"
_DEQUANTIZED = f"""BATCH_MATMUL CONV_2D CONV_3D CONV_3D_TRANSPOSE DEPTHWISE_CONV_2D FULLY_CONNECTED
    TRANSPOSE_CONV {_LSTMS} {_RNNS}"""
# There is no row for 4-bit weights behind DEQUANTIZE, which take an operator off XNNPACK.
_FLOAT_ACTIVATIONS = merged(
    rows(_DEQUANTIZED, Kernel(dequantizes=True), WEIGHTS8),
    rows(
        f"{_DEQUANTIZED} EMBEDDING_LOOKUP GATHER",
        Kernel(dequantizes=True, accepts=limits.fits_float16),
        WEIGHTS16,
    ),
    rows("GATHER", Kernel(dequantizes=True, accepts=limits.reads_rows), WEIGHTS8, WEIGHTS4),
    rows("EMBEDDING_LOOKUP", Kernel(4, accepts=limits.reads_rows), WEIGHTS8),
    # This kernel starts each row on a whole byte.
    rows("EMBEDDING_LOOKUP", Kernel(4, accepts=limits.reads_even_rows), WEIGHTS4),
    *(
        rows(code, Kernel(version, accepts=rows_divide(mode.block)), mode)
        for code, version in (("FULLY_CONNECTED", 12), ("EMBEDDING_LOOKUP", 4))
        for mode in BLOCKWISE
    ),
    rows("BATCH_MATMUL", Kernel(4, adjust=_with_asymmetric_input), DYNAMIC8),
    rows(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        Kernel(3, accepts=limits.plain_lstm, adjust=_with_asymmetric_input),
        DYNAMIC8,
    ),
)
# The operators whose uint8 kernel gives what the int8 one does. Only Requantize leads to them.
UNSIGNED = """ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D
    FULLY_CONNECTED GATHER HARD_SWISH LEAKY_RELU LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MUL PACK
    PAD RELU RELU6 RESHAPE RESIZE_BILINEAR SHAPE SLICE SOFTMAX SPLIT SQUEEZE STRIDED_SLICE SUB TANH
    TRANSPOSE"""
_UNSIGNED = {code: {UINT8: replace(_COMPUTING[code][INT8], version=1)} for code in UNSIGNED.split()}
# XNNPACK leaves these to built-in kernels, which take 3 to 800 times as long as float does.
_SLOW = {
    INT8: """ABS AVERAGE_POOL_2D DIV EXP GELU HARD_SWISH L2_NORMALIZATION LOG LOG_SOFTMAX MAXIMUM
        MINIMUM PRELU RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RSQRT SOFTMAX SQRT SQUARED_DIFFERENCE""",
    DYNAMIC8: "DEPTHWISE_CONV_2D",
}


def _changed(codes: str, mode: Mode, **fields: Any) -> dict[str, Row]:
    return {code: {mode: replace(_COMPUTING[code][mode], **fields)} for code in codes.split()}


KERNELS = merged(
    _COMPUTING,
    _FLOAT_ACTIVATIONS,
    _UNSIGNED,
    *(_changed(codes, mode, slow=True) for mode, codes in _SLOW.items()),
    _changed("FULLY_CONNECTED", DYNAMIC4, accepts=limits.has_even_depth),
    _changed("CONV_2D", DYNAMIC4, accepts=limits.is_even_pointwise),
)
DELEGATED = merged(
    _changed("BATCH_MATMUL", INT8, symmetric=(1,)), _changed("ADD SUB", INT8, least_ratio=2**-10)
)
"""What these kernels must ask of their tensors besides, for XNNPACK to take them."""
