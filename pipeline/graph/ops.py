"""One row of facts for each operator. They hold on every target."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pipeline.graph.operator import Operator

ANY = 2**31
"""The number of optional inputs of an operator that takes any number."""


class Trait(Flag):
    """What an operator does with the values of its inputs."""

    NONE = 0
    ELEMENTWISE = auto()  # Each output value depends on the input values at its own position.
    SELECTS = auto()  # Clipping its inputs and clipping its output come to the same.
    MOVES = auto()  # It computes nothing: each output value is an input value, or zero.
    REARRANGES = auto()  # Its output holds each value of its first input once.
    RESHAPES = auto()  # It rearranges, and keeps the order of the values.
    JOINS = auto()  # Its output holds each value of all its inputs once.
    KEEPS_ZERO = auto()  # A zero in its first input is a zero in its output.
    SCALES = auto()  # A positive factor on an input channel comes out on that channel.
    REDUCES = auto()  # It removes the axes that its second input lists.
    BOUNDED = auto()  # Its output stays in a narrow band, whatever the input's scale.
    MAKES_NAN = auto()  # It is undefined for some finite inputs.
    FUSES = auto()  # Its options can hold a RELU or a RELU6.
    CONVERTS = auto()  # It changes a tensor's type, and keeps its real values.
    READS_SHAPE = auto()  # It reads a tensor's shape, and none of its values.
    CARRIES = auto()  # It hands tensors to another graph or a variable.
    STATEFUL = auto()  # It sets up state that outlives a run.
    SIDE_EFFECT = auto()  # It may change something other than its outputs.


class Layout(NamedTuple):
    """The input positions of an operator with weights, and the weights' output-channel axis."""

    data: int
    weights: int
    bias: int
    axis: int


@dataclass(frozen=True)
class OpInfo:
    """The facts of one operator type."""

    inputs: int | None = None
    """How many inputs must be present. None leaves the operator's form unchecked."""
    traits: Trait = Trait.NONE
    options: str | None = None
    """The name of its options table, less `Options`."""
    needs_options: bool = False
    optional: int = 0
    outputs: int | None = 1
    typed: tuple[int, int] = (0, 1)
    """The slice of the inputs that have the outputs' type."""
    layout: Layout | None = None
    table: int | None = None
    """The input in which it looks values up."""
    divisor: int | None = None
    """The input at which a zero makes the result infinite."""
    sized_by: int | None = None
    """The input whose values set the size of the output."""
    matrices: Callable[["Operator"], Mapping[int, int | None]] | None = None
    """Lists the inputs that can be weights though it has no layout, each with its channel axis."""
    macs: Callable[["Operator"], int] | None = None
    """Counts the multiply-accumulates of one run."""


def _per_output(first: int, last: int | None = None) -> Callable[["Operator"], int]:
    """Count the work of an operator whose every output sums over these axes of its weights."""
    return lambda op: op.outputs[0].size * math.prod(op.operands[1].shape[first:last])


def _transpose_conv_macs(op: "Operator") -> int:
    return op.operands[2].size * math.prod(op.operands[1].shape[:3])


def _matmul_macs(op: "Operator") -> int:
    depth = op.operands[0].shape[-2:] or (1, 1)
    return op.outputs[0].size * depth[0 if op.option("adjX") else -1]


def _matmul_matrices(op: "Operator") -> dict[int, int | None]:
    rank = len(op.operands[1].shape)
    return {1: rank - (2 if op.option("adjY") else 1)} if rank > 1 else {}


def _conv_3d_macs(op: "Operator") -> int:
    """Each value on the side with fewer positions meets one channel's share of the weights."""
    side = op.outputs[0] if op.code == "CONV_3D" else op.operands[2]
    return side.size * math.prod(op.operands[1].shape[:4])


def _recurrent(*positions: int) -> OpInfo:
    """A fused recurrent operator uses each matrix once a step. Its kernel takes one scale each."""

    def macs(op: "Operator") -> int:
        steps = math.prod(op.operands[0].shape[:-1])
        return steps * sum(matrix.size for matrix in map(op.input, positions) if matrix)

    return OpInfo(matrices=lambda _: dict.fromkeys(positions), macs=macs)


CONVOLUTIONS = "CONV_2D", "DEPTHWISE_CONV_2D"
COMPOSITE = "STABLEHLO_COMPOSITE"
SAME, VALID = 0, 1
"""The values of the option `padding`."""
_T = Trait
_EACH = _T.ELEMENTWISE
_MOVES = _T.SELECTS | _T.MOVES
_REARRANGES = _MOVES | _T.REARRANGES | _T.KEEPS_ZERO
_ALL, _NO = (0, ANY), (0, 0)
_strict = partial(OpInfo, needs_options=True)
_weighted = partial(_strict, optional=1, typed=(0, 2), layout=Layout(0, 1, 2, axis=0))

_ROWS = {
    "CONV_2D": _weighted(2, _T.FUSES, "Conv2D", macs=_per_output(1)),
    "DEPTHWISE_CONV_2D": _weighted(
        2, _T.FUSES, "DepthwiseConv2D", layout=Layout(0, 1, 2, axis=3), macs=_per_output(1, 3)
    ),
    "FULLY_CONNECTED": _weighted(
        2, _T.FUSES, "FullyConnected", needs_options=False, outputs=None, macs=_per_output(1)
    ),
    "TRANSPOSE_CONV": _weighted(
        3,
        options="TransposeConv",
        typed=(1, 3),
        layout=Layout(2, 1, 3, axis=0),
        sized_by=0,
        macs=_transpose_conv_macs,
    ),
    "BATCH_MATMUL": OpInfo(
        2, options="BatchMatMul", typed=(0, 2), matrices=_matmul_matrices, macs=_matmul_macs
    ),
    "CONV_3D": _strict(
        2, options="Conv3D", optional=1, matrices=lambda _: {1: 4}, macs=_conv_3d_macs
    ),
    "CONV_3D_TRANSPOSE": OpInfo(matrices=lambda _: {1: 3}, macs=_conv_3d_macs),
    "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM": _recurrent(*range(1, 9), 16),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _recurrent(*range(1, 9), 16, *range(18, 26), 33),
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN": _recurrent(1, 2),
    "GRU": OpInfo(2, options="GRU", optional=4, macs=_recurrent(1, 3).macs),
    # Elementwise.
    "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGICAL_NOT NEG ROUND SIGN SIN": OpInfo(1, _EACH),
    "SQUARE": OpInfo(1, _EACH),
    "FAKE_QUANT": _strict(1, _EACH, "FakeQuant"),
    "LOGISTIC TANH": OpInfo(1, _EACH | _T.BOUNDED),
    "RELU": OpInfo(1, _EACH | _T.SELECTS | _T.SCALES),
    "RELU6 RELU_0_TO_1": OpInfo(1, _EACH | _T.SELECTS | _T.BOUNDED),
    "RELU_N1_TO_1": OpInfo(1, _EACH | _T.SELECTS),
    "LEAKY_RELU": OpInfo(1, _EACH | _T.SCALES, "LeakyRelu"),
    "PRELU": OpInfo(2, _EACH | _T.SCALES, typed=_ALL),
    "GELU": OpInfo(1, _EACH, options="Gelu"),
    "SQRT": OpInfo(1, _EACH | _T.MAKES_NAN | _T.KEEPS_ZERO),
    "RSQRT": OpInfo(1, _EACH | _T.MAKES_NAN | _T.BOUNDED, divisor=0),
    "LOG": OpInfo(1, _EACH | _T.MAKES_NAN, divisor=0),
    **{
        code: OpInfo(2, _EACH | _T.FUSES, code.title(), typed=_ALL)
        for code in ("ADD", "MUL", "SUB")
    },
    "DIV": OpInfo(2, _EACH | _T.MAKES_NAN, "Div", typed=_ALL, divisor=1),
    "FLOOR_DIV FLOOR_MOD POW": OpInfo(2, _EACH | _T.MAKES_NAN, typed=_ALL),
    "MAXIMUM MINIMUM": OpInfo(2, _EACH | _T.SELECTS, typed=_ALL),
    "SQUARED_DIFFERENCE": OpInfo(2, _EACH, typed=_ALL),
    "ADD_N": OpInfo(1, _EACH, optional=ANY, typed=_ALL),
    "LOGICAL_AND LOGICAL_OR": OpInfo(2, _EACH),
    "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL": OpInfo(2, _EACH, typed=_NO),
    # Reductions, pools and normalizations.
    "MEAN SUM": OpInfo(2, _T.REDUCES | _T.SCALES, "Reducer"),
    "REDUCE_MAX REDUCE_MIN": OpInfo(2, _T.REDUCES | _T.SCALES | _T.SELECTS, "Reducer"),
    "REDUCE_ALL REDUCE_ANY REDUCE_PROD": OpInfo(2, _T.REDUCES, "Reducer"),
    "ARG_MAX ARG_MIN": OpInfo(2, typed=_NO),
    "TOPK_V2": OpInfo(2, _T.SELECTS, outputs=2, typed=_NO),
    "DENSIFY LOG_SOFTMAX ZEROS_LIKE": OpInfo(1),
    "CUMSUM": OpInfo(2, options="Cumsum"),
    "AVERAGE_POOL_2D": _strict(1, _T.SCALES, "Pool2D"),
    "MAX_POOL_2D": _strict(1, _T.SCALES | _T.SELECTS, "Pool2D"),
    "L2_POOL_2D": _strict(1, options="Pool2D"),
    "RESIZE_BILINEAR": OpInfo(2, _T.SCALES, "ResizeBilinear", sized_by=1),
    "SOFTMAX": _strict(1, _T.BOUNDED, "Softmax"),
    "INSTANCE_NORM": _strict(3, options="InstanceNorm"),
    "L2_NORMALIZATION": OpInfo(1, options="L2Norm"),
    "LOCAL_RESPONSE_NORMALIZATION": _strict(1, options="LocalResponseNormalization"),
    "RMS_NORM": _strict(2, options="RmsNorm", optional=1),
    "ROPE": OpInfo(3, options="RoPE"),
    # Operators that only move values.
    "RESHAPE": OpInfo(1, _REARRANGES | _T.RESHAPES, "Reshape", optional=1),
    "SQUEEZE": OpInfo(1, _REARRANGES | _T.RESHAPES, "Squeeze"),
    "EXPAND_DIMS": OpInfo(2, _REARRANGES | _T.RESHAPES),
    "TRANSPOSE": OpInfo(2, _REARRANGES),
    "CONCATENATION": OpInfo(1, _MOVES | _T.JOINS, "Concatenation", optional=ANY, typed=_ALL),
    "PACK": _strict(1, _MOVES | _T.JOINS, "Pack", optional=ANY, typed=_ALL),
    "BROADCAST_TO TILE": OpInfo(2, _MOVES | _T.KEEPS_ZERO, sized_by=1),
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": OpInfo(3, _MOVES | _T.SCALES),
    "DEPTH_TO_SPACE": _strict(1, _MOVES, "DepthToSpace"),
    "SPACE_TO_DEPTH": _strict(1, _MOVES, "SpaceToDepth"),
    "PAD PADV2": OpInfo(2, _MOVES, optional=1, sized_by=1),
    "MIRROR_PAD": OpInfo(2, _MOVES, "MirrorPad", sized_by=1),
    "RESIZE_NEAREST_NEIGHBOR": OpInfo(2, _MOVES | _T.SCALES, "ResizeNearestNeighbor", sized_by=1),
    "REVERSE_V2": OpInfo(2, _MOVES),
    "SELECT SELECT_V2": OpInfo(3, _MOVES, typed=(1, 3)),
    "SLICE": OpInfo(3, _MOVES),
    "STRIDED_SLICE": OpInfo(4, _MOVES, "StridedSlice"),
    "SPLIT": _strict(2, _MOVES, "Split", outputs=None, typed=(1, 2)),
    "SPLIT_V": _strict(3, _MOVES, "SplitV", outputs=None),
    "UNPACK": _strict(1, _MOVES, "Unpack", outputs=None),
    # Lookups, conversions, shapes and control flow.
    "EMBEDDING_LOOKUP": OpInfo(2, typed=_NO, table=1),
    "GATHER": OpInfo(2, options="Gather", table=0),
    "GATHER_ND": OpInfo(2, table=0),
    "DEQUANTIZE QUANTIZE": OpInfo(1, _T.CONVERTS, typed=_NO),
    "CAST WHERE": OpInfo(1, typed=_NO),
    "RANK SHAPE": OpInfo(1, _T.READS_SHAPE, typed=_NO),
    "FILL": OpInfo(2, typed=_NO, sized_by=0),
    "ONE_HOT": OpInfo(4, options="OneHot", typed=(2, 4), sized_by=1),
    "RANGE": OpInfo(3),
    "IF": _strict(1, _T.CARRIES, "If", optional=ANY, outputs=None, typed=_NO),
    "WHILE": _strict(1, _T.CARRIES, "While", optional=ANY, outputs=None, typed=_NO),
    "CALL_ONCE": _strict(0, _T.STATEFUL, "CallOnce", outputs=0, typed=_NO),
    "HASHTABLE VAR_HANDLE": OpInfo(traits=_T.STATEFUL),
    "READ_VARIABLE": OpInfo(traits=_T.CARRIES),
    "ASSIGN_VARIABLE": OpInfo(traits=_T.CARRIES | _T.SIDE_EFFECT),
    "CUSTOM DELEGATE HASHTABLE_IMPORT": OpInfo(traits=_T.SIDE_EFFECT),
}
OPS = {code: info for codes, info in _ROWS.items() for code in codes.split()}
UNKNOWN = OpInfo()
