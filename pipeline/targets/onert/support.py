"""The part of Circle that onert, Samsung's CPU runtime, computes rightly.

tests/pipeline/targets/test_onert.py runs every row on onert 0.1.0.
"""

import math

from pipeline.graph import DType, Model, Operator, Trait
from pipeline.graph.mode import UINT8
from pipeline.graph.operator import Activation
from pipeline.targets.kernel import Kernel, Tie, rows

# EMBEDDING_LOOKUP and HARD_SWISH are written as other operators.
KERNELS = {
    **rows(
        """ADD ARG_MAX ARG_MIN CONV_2D DEPTHWISE_CONV_2D EQUAL FULLY_CONNECTED GREATER GREATER_EQUAL
        HARD_SWISH LESS LESS_EQUAL MEAN MUL NOT_EQUAL RANK SHAPE SUB""",
        Kernel(),
        UINT8,
    ),
    # None of these kernels rescales.
    **rows(
        """BATCH_TO_SPACE_ND DEPTH_TO_SPACE EMBEDDING_LOOKUP EXPAND_DIMS GATHER MAX_POOL_2D PAD
        RESHAPE SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQUEEZE TRANSPOSE""",
        Kernel(tie=Tie.BOTH, strict=True),
        UINT8,
    ),
    **rows("AVERAGE_POOL_2D RESIZE_BILINEAR SPLIT", Kernel(tie=Tie.FORWARD, strict=True), UINT8),
    **rows("CONCATENATION MAXIMUM MINIMUM PADV2", Kernel(tie=Tie.BACKWARD, strict=True), UINT8),
    **rows("LOGISTIC SOFTMAX", Kernel(fixed={8: (1 / 256, 0)}), UINT8),
    **rows("L2_NORMALIZATION TANH", Kernel(fixed={8: (1 / 128, 128)}), UINT8),
    **rows("LOG_SOFTMAX", Kernel(fixed={8: (16 / 256, 255)}), UINT8),
}

# These have no uint8 kernel, or as with SUM a wrong one.
FLOAT_ONLY = frozenset(
    """ABS ADD_N BATCH_MATMUL BROADCAST_TO CAST COS DIV ELU EXP FILL FLOOR FLOOR_DIV FLOOR_MOD GELU
    IF LEAKY_RELU LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR NEG ONE_HOT PACK POW RANGE REDUCE_ALL
    REDUCE_ANY REDUCE_MAX REDUCE_PROD RELU RELU6 REVERSE_V2 RMS_NORM ROPE ROUND RSQRT SELECT
    SELECT_V2 SIN SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUM TILE UNPACK WHILE
    ZEROS_LIKE""".split()  # noqa: SIM905
)
_UP_TO_RANK_4 = ("BATCH_MATMUL", "PAD", "PADV2", "SLICE")


def obstacle(op: Operator) -> str | None:
    """Why onert cannot compute an operator even in float32, if it cannot."""
    if not has_kernel(op) or op.code == "SPLIT_V":
        return "no working kernel"
    if op.activation is Activation.TANH:
        return "a fused TANH"
    if op.activation is not Activation.NONE and op.code == "CONCATENATION":
        return "a fused activation"
    shape = op.operands[0].shape if op.operands else ()
    if (op.has(Trait.REDUCES) or op.code in _UP_TO_RANK_4) and len(shape) > 4:
        return "more than 4 dimensions"
    if op.option("keepNumDims") and (op.outputs[0].shape_signature or ()).count(-1) > 1:
        return "two dynamic sizes"
    if op.code == "CONV_2D" and shape[-1:] != op.operands[1].shape[-1:]:
        return "groups"
    if op.code == "ROPE" and (op.option("mode") or math.prod(op.operands[1].shape[:-1]) > 1):
        return "GPT-J pairs, or a table row for each position"
    if op.has(Trait.REDUCES) and len(shape) == 4:
        made = op.outputs[0].shape
        if len(made) in (2, 3) and made not in ((shape[0], shape[3]), shape[:3]):
            return "these axes without keep_dims"
    return None


def has_kernel(op: Operator) -> bool:
    """Whether onert takes an operator of this type, in float32 at least."""
    return op.code in {*KERNELS, *FLOAT_ONLY, "SPLIT_V"} or op.has(Trait.CONVERTS)


def refusal(result: Model) -> str | None:
    """What makes onert refuse a result with an error, if anything does."""
    for op in result.operators:
        types = {tensor.dtype for tensor in (*op.operands, *op.outputs) if tensor.is_quantized}
        if not has_kernel(op):
            return op.label
        if op.code.startswith("PAD") and len(op.operands[0].shape) > 4:
            return f"{op.code} of more than 4 dimensions"
        if DType.int16 in types:
            return "int16"
        if DType.uint8 in types and op.code in FLOAT_ONLY - {"CAST", "SUM"}:
            return f"uint8 {op.code}"
    return None
