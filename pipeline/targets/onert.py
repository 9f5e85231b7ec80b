"""The part of Circle that onert, Samsung's CPU runtime, computes rightly.

tests/test_onert.py runs every row on onert 0.1.0.
"""

import math

from pipeline.errors import UserError, some
from pipeline.graph import DType, Format, Model, Operator
from pipeline.graph.operator import CONVERSIONS, Activation
from pipeline.targets.rule import Rule, Tie, rows
from pipeline.targets.target import Granularity, Target

RULES = {
    **rows(
        """ADD ARG_MAX ARG_MIN CONV_2D DEPTHWISE_CONV_2D EQUAL FULLY_CONNECTED GREATER GREATER_EQUAL
        LESS LESS_EQUAL MEAN MUL NOT_EQUAL RANK SHAPE SUB""",
        Rule(),
    ),
    # None of these kernels rescales.
    **rows(
        """BATCH_TO_SPACE_ND DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D PAD RESHAPE SLICE
        SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQUEEZE TRANSPOSE""",
        Rule(Tie.BOTH, strict=True),
    ),
    **rows("AVERAGE_POOL_2D RESIZE_BILINEAR SPLIT", Rule(Tie.FORWARD, strict=True)),
    **rows("CONCATENATION MAXIMUM MINIMUM PADV2", Rule(Tie.BACKWARD, strict=True)),
    **rows("LOGISTIC SOFTMAX", Rule(fixed={8: (1 / 256, 0)})),
    **rows("L2_NORMALIZATION TANH", Rule(fixed={8: (1 / 128, 128)})),
    "LOG_SOFTMAX": Rule(fixed={8: (16 / 256, 255)}),
}

# These have no uint8 kernel, or as with SUM a wrong one.
FLOAT_ONLY = frozenset(
    """ABS ADD_N BATCH_MATMUL BROADCAST_TO CAST COS DIV ELU EXP FILL FLOOR FLOOR_DIV FLOOR_MOD GELU
    IF LEAKY_RELU LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR NEG ONE_HOT PACK POW RANGE REDUCE_ALL
    REDUCE_ANY REDUCE_MAX REDUCE_PROD RELU RELU6 REVERSE_V2 RMS_NORM ROPE ROUND RSQRT SELECT
    SELECT_V2 SIN SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUM TILE UNPACK WHILE
    ZEROS_LIKE""".split()  # noqa: SIM905
)
_REDUCTIONS = ("MEAN", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_PROD", "SUM")
_UP_TO_RANK_4 = (*_REDUCTIONS, "BATCH_MATMUL", "PAD", "PADV2", "SLICE")

TARGET = Target(
    name="onert",
    format=Format.circle,
    runtimes="onert's CPU back end",
    rules=RULES,
    weights={DType.uint8: DType.uint8},
    granularities={DType.uint8: (Granularity.layer,)},
    borders=(DType.float32, DType.uint8),
)


def require_kernels(model: Model) -> None:
    """Refuse a model with operators that onert rejects or gets wrong even in float32."""
    if found := [f"{op} ({why})" for op in model.operators if (why := _obstacle(op))]:
        raise UserError(
            f"onert cannot compute {len(found)} of the model's operators, even in float32: "
            f"{some(found, 4)}. Replace them, or use target=litert."
        )


def _obstacle(op: Operator) -> str | None:
    if op.code not in RULES and op.code not in FLOAT_ONLY and op.code not in CONVERSIONS:
        return "no working kernel"
    if op.activation is Activation.TANH:
        return "a fused TANH"
    if op.activation is not Activation.NONE and op.code == "CONCATENATION":
        return "a fused activation"
    shape = op.sources[0].shape if op.sources else ()
    if op.code in _UP_TO_RANK_4 and len(shape) > 4:
        return "more than 4 dimensions"
    if op.code == "CONV_2D" and shape[-1:] != op.sources[1].shape[-1:]:
        return "groups"
    if op.code == "ROPE" and (op.option("mode") or math.prod(op.sources[1].shape[:-1]) > 1):
        return "GPT-J pairs, or a table row for each position"
    if op.code in _REDUCTIONS and len(shape) == 4:
        made = op.outputs[0].shape
        if len(made) in (2, 3) and made not in ((shape[0], shape[3]), shape[:3]):
            return "these axes without keep_dims"
    return None
