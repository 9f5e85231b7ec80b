"""What a well-formed operator looks like. The schemas leave arity and options open."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pipeline.formats.limits import MAX_RANK
from pipeline.graph import Operator, Tensor
from pipeline.graph.operator import Activation
from pipeline.targets.rule import LAYERS

Row = TypeVar("Row")
_ANY = 2**31


@dataclass(frozen=True)
class _Form:
    inputs: int
    """How many must be present."""
    optional: int = 0
    outputs: int | None = 1
    table: str | None = None
    required: bool = False
    """The options have no usable defaults."""


def _rows(codes: str, row: Row) -> dict[str, Row]:
    return dict.fromkeys(codes.split(), row)


_FORMS = {
    **_rows(
        "ABS CAST CEIL COS DENSIFY DEQUANTIZE ELU EXP FLOOR HARD_SWISH LOG LOGICAL_NOT LOGISTIC "
        "LOG_SOFTMAX NEG QUANTIZE RANK RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND RSQRT SHAPE SIGN "
        "SIN SQRT SQUARE TANH WHERE ZEROS_LIKE",
        _Form(1),
    ),
    **_rows(
        "ARG_MAX ARG_MIN BROADCAST_TO EMBEDDING_LOOKUP EQUAL EXPAND_DIMS FILL FLOOR_DIV FLOOR_MOD "
        "GATHER_ND GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM "
        "NOT_EQUAL POW PRELU REVERSE_V2 SQUARED_DIFFERENCE TILE TRANSPOSE",
        _Form(2),
    ),
    **_rows("BATCH_TO_SPACE_ND RANGE SELECT SELECT_V2 SLICE SPACE_TO_BATCH_ND", _Form(3)),
    **_rows("PAD PADV2", _Form(2, 1)),
    **_rows(
        "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
        _Form(2, table="Reducer"),
    ),
    **_rows("AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D", _Form(1, table="Pool2D", required=True)),
    **{code: _Form(2, table=code.title()) for code in ("ADD", "CUMSUM", "DIV", "MUL", "SUB")},
    "ADD_N": _Form(1, _ANY),
    "BATCH_MATMUL": _Form(2, table="BatchMatMul"),
    "CALL_ONCE": _Form(0, outputs=0, table="CallOnce", required=True),
    "CONCATENATION": _Form(1, _ANY, table="Concatenation"),
    "CONV_2D": _Form(2, 1, table="Conv2D", required=True),
    "CONV_3D": _Form(2, 1, table="Conv3D", required=True),
    "DEPTHWISE_CONV_2D": _Form(2, 1, table="DepthwiseConv2D", required=True),
    "DEPTH_TO_SPACE": _Form(1, table="DepthToSpace", required=True),
    "FULLY_CONNECTED": _Form(2, 1, outputs=None, table="FullyConnected"),
    "GATHER": _Form(2, table="Gather"),
    "GELU": _Form(1, table="Gelu"),
    "GRU": _Form(2, 4, table="GRU"),
    "IF": _Form(1, _ANY, outputs=None, table="If", required=True),
    "INSTANCE_NORM": _Form(3, table="InstanceNorm", required=True),
    "L2_NORMALIZATION": _Form(1, table="L2Norm"),
    "LEAKY_RELU": _Form(1, table="LeakyRelu"),
    "LOCAL_RESPONSE_NORMALIZATION": _Form(1, table="LocalResponseNormalization", required=True),
    "MIRROR_PAD": _Form(2, table="MirrorPad"),
    "ONE_HOT": _Form(4, table="OneHot"),
    "PACK": _Form(1, _ANY, table="Pack", required=True),
    "RESHAPE": _Form(1, 1, table="Reshape"),
    "RESIZE_BILINEAR": _Form(2, table="ResizeBilinear"),
    "RESIZE_NEAREST_NEIGHBOR": _Form(2, table="ResizeNearestNeighbor"),
    "RMS_NORM": _Form(2, 1, table="RmsNorm", required=True),
    "ROPE": _Form(3, table="RoPE"),
    "SOFTMAX": _Form(1, table="Softmax", required=True),
    "SPACE_TO_DEPTH": _Form(1, table="SpaceToDepth", required=True),
    "SPLIT": _Form(2, outputs=None, table="Split", required=True),
    "SPLIT_V": _Form(3, outputs=None, table="SplitV", required=True),
    "SQUEEZE": _Form(1, table="Squeeze"),
    "STRIDED_SLICE": _Form(4, table="StridedSlice"),
    "TOPK_V2": _Form(2, outputs=2),
    "TRANSPOSE_CONV": _Form(3, 1, table="TransposeConv", required=True),
    "UNPACK": _Form(1, outputs=None, table="Unpack", required=True),
    "WHILE": _Form(1, _ANY, outputs=None, table="While", required=True),
}
_POSITIVE = range(1, 2**20)
# The values that an option may have, in whichever table.
_VALUES = {
    **dict.fromkeys(("strideD", "strideH", "strideW", "blockSize"), _POSITIVE),
    **dict.fromkeys(("dilationDFactor", "dilationHFactor", "dilationWFactor"), _POSITIVE),
    **dict.fromkeys(("filterHeight", "filterWidth"), _POSITIVE),
    "fusedActivationFunction": range(len(Activation)),
    "padding": range(2),
    "radius": range(2**20),
}
# The inputs that have the outputs' type, where that is not just the first.
_TYPED = {
    **_rows("ADD ADD_N CONCATENATION DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL", slice(None)),
    **_rows("PACK POW PRELU SQUARED_DIFFERENCE SUB", slice(None)),
    **_rows("SELECT SELECT_V2", slice(1, 3)),
    **_rows("BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED", slice(0, 2)),
    "SPLIT": slice(1, 2),
    "TRANSPOSE_CONV": slice(1, 3),
    "ONE_HOT": slice(2, 4),
    **_rows(
        "ARG_MAX ARG_MIN CALL_ONCE CAST DEQUANTIZE EMBEDDING_LOOKUP EQUAL FILL GREATER "
        "GREATER_EQUAL IF LESS LESS_EQUAL NOT_EQUAL QUANTIZE RANK SHAPE TOPK_V2 WHERE WHILE",
        slice(0),
    ),
}
_SIZED = {
    *("BROADCAST_TO", "FILL", "TRANSPOSE_CONV", "ONE_HOT", "TILE", "PAD", "PADV2", "MIRROR_PAD"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}
# An output above this many elements, and above its stored shape, is no mere stale shape.
_SUSPECT_SIZE = 2**24


def operator_fault(op: Operator) -> str:
    """What is wrong with an operator, as the rest of a sentence about it, or nothing."""
    for name, value in op.options.fields.items() if op.options else ():
        if name in _VALUES and value not in _VALUES[name]:
            return f"has the option {name} = {value}"
    form = _FORMS.get(op.code)
    if form is None:
        return ""
    fault = _arity_fault(op, form) or _table_fault(op, form)
    return fault or _type_fault(op) or _layer_fault(op) or _size_fault(op)


def _arity_fault(op: Operator, form: _Form) -> str:
    needed = op.inputs if form.optional == _ANY else op.inputs[: form.inputs]
    if not form.inputs <= len(op.inputs) <= form.inputs + form.optional or None in needed:
        return f"has the wrong number of inputs, {len(op.sources)}"
    wanted = op.option("numSplits", op.option("num", form.outputs))
    if len(op.outputs) != wanted and (wanted is not None or not (op.outputs or op.subgraphs)):
        return f"has the wrong number of outputs, {len(op.outputs)}"
    return ""


def _table_fault(op: Operator, form: _Form) -> str:
    if form.table is None or (op.options is None and not form.required):
        return ""
    found, wanted = op.options.table if op.options else "no options", f"{form.table}Options"
    return "" if found == wanted else f"has {found} where it needs {wanted}"


def _type_fault(op: Operator) -> str:
    """Some of LiteRT's kernels abort the process on these. Grids are the targets' concern."""
    for source in op.sources[_TYPED.get(op.code, slice(1))]:
        for made in op.outputs:
            hybrid = source.is_constant and made.is_float and source.dtype.bits <= 16
            if source.dtype is not made.dtype and not (hybrid or source.grid or made.grid):
                return f"turns {source.dtype} into {made.dtype}"
    return ""


def _layer_fault(op: Operator) -> str:
    if not (layer := LAYERS.get(op.code)):
        return ""
    weights, bias = op.sources[layer.weights], op.input(layer.bias)
    if not weights.is_constant and not weights.shape:
        return ""  # Computed, and of unknown rank.
    if len(weights.shape) != (2 if op.code == "FULLY_CONNECTED" else 4) or (
        weights.is_constant and not weights.size
    ):
        return f"has weights of shape {list(weights.shape)}"
    if bias and bias.is_constant and bias.size not in (1, weights.shape[layer.axis]):
        return f"has weights of shape {list(weights.shape)}, but {bias.size} biases"
    return ""


def _size_fault(op: Operator) -> str:
    """Runtimes size these outputs by a constant, whatever shape the file stores."""
    at = 0 if op.code in ("FILL", "TRANSPOSE_CONV") else 1
    if op.code not in _SIZED or not (given := op.sources[at]).is_constant:
        return ""
    source, made = op.sources[0], op.outputs[0]
    size = _asked_size(op.code, source, np.ravel(given.values)[: 2 * MAX_RANK].tolist())
    if not 0 <= size <= max(_SUSPECT_SIZE, made.size) and made.shape and not made.is_dynamic:
        return f"asks for {size:,} elements, but its output has the shape {list(made.shape)}"
    return ""


def _asked_size(code: str, source: Tensor, given: list[int]) -> int:
    if "PAD" in code:
        return math.prod(map(sum, zip(source.shape, given[::2], given[1::2], strict=False)))
    if "RESIZE" in code:
        return math.prod((*source.shape[:1], *given[:2], *source.shape[3:]))
    return math.prod(given) * (source.size if code in ("ONE_HOT", "TILE") else 1)
