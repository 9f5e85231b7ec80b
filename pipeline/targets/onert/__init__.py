"""The part of Circle that onert, Samsung's CPU runtime, computes rightly.

tests/pipeline/targets/test_onert.py runs every row on onert 0.1.0.
"""

import math
from typing import Self

from pipeline.errors import UserError, some
from pipeline.graph import DType, Format, Granularity, Mode, Model, Operator, Trait
from pipeline.graph.operator import Activation
from pipeline.rewrite.bias import add_biases
from pipeline.targets.blocks import GGML_KERNELS, GGML_LEVELS, bare_ggml_products
from pipeline.targets.kernel import Kernel, Tie, merged, rows
from pipeline.targets.onert.rewrites import add_shapes, name_tensors, rounding_once
from pipeline.targets.target import Target

UINT8 = Mode(DType.uint8, DType.uint8)


KERNELS = {
    **rows(
        """ADD ARG_MAX ARG_MIN CONV_2D DEPTHWISE_CONV_2D EQUAL FULLY_CONNECTED GREATER GREATER_EQUAL
        LESS LESS_EQUAL MEAN MUL NOT_EQUAL RANK SHAPE SUB""",
        Kernel(),
        UINT8,
    ),
    # None of these kernels rescales.
    **rows(
        """BATCH_TO_SPACE_ND DEPTH_TO_SPACE EXPAND_DIMS GATHER MAX_POOL_2D PAD RESHAPE SLICE
        SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQUEEZE TRANSPOSE""",
        Kernel(tie=Tie.BOTH, strict=True),
        UINT8,
    ),
    **rows("AVERAGE_POOL_2D RESIZE_BILINEAR SPLIT", Kernel(tie=Tie.FORWARD, strict=True), UINT8),
    **rows("CONCATENATION MAXIMUM MINIMUM PADV2", Kernel(tie=Tie.BACKWARD, strict=True), UINT8),
    **rows("LOGISTIC SOFTMAX", Kernel(fixed={8: (1 / 256, 0)}), UINT8),
    **rows("L2_NORMALIZATION TANH", Kernel(fixed={8: (1 / 128, 128)}), UINT8),
    **rows("LOG_SOFTMAX", Kernel(fixed={8: (16 / 256, 255)}), UINT8),
}
_NUDGED = rows("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED", Kernel(adjust=rounding_once), UINT8)

# These have no uint8 kernel, or as with SUM a wrong one.
FLOAT_ONLY = frozenset(
    """ABS ADD_N BATCH_MATMUL BROADCAST_TO CAST COS DIV ELU EXP FILL FLOOR FLOOR_DIV FLOOR_MOD GELU
    IF LEAKY_RELU LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR NEG ONE_HOT PACK POW RANGE REDUCE_ALL
    REDUCE_ANY REDUCE_MAX REDUCE_PROD RELU RELU6 REVERSE_V2 RMS_NORM ROPE ROUND RSQRT SELECT
    SELECT_V2 SIN SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUM TILE UNPACK WHILE
    ZEROS_LIKE""".split()  # noqa: SIM905
)
_UP_TO_RANK_4 = ("BATCH_MATMUL", "PAD", "PADV2", "SLICE")


class Onert(Target):
    """This target writes uint8 Circle files, and refuses operators that onert cannot run."""

    name = "onert"
    format = Format.circle
    runtimes = "onert's CPU back end"
    kernels = merged(KERNELS, GGML_KERNELS)
    levels = {8: UINT8, **GGML_LEVELS}
    granularities = {DType.uint8: (Granularity.layer,)}
    io_types = DType.float32, DType.uint8
    export_rewrites = bare_ggml_products, add_biases, add_shapes, name_tensors

    def configured(self, *, one_compatible: bool, tied_max_pool: bool) -> Self:
        return self if one_compatible else self.with_kernels(_NUDGED)

    def check_model(self, model: Model) -> None:
        if refused := [f"{op} ({why})" for op in model.operators if (why := _obstacle(op))]:
            raise UserError(
                f"onert cannot compute {len(refused)} of the model's operators, even in float32: "
                f"{some(refused, 4)}. Replace them, or use target=litert."
            )


def _obstacle(op: Operator) -> str | None:
    if op.code not in KERNELS and op.code not in FLOAT_ONLY and not op.has(Trait.CONVERTS):
        return "no working kernel"
    if op.activation is Activation.TANH:
        return "a fused TANH"
    if op.activation is not Activation.NONE and op.code == "CONCATENATION":
        return "a fused activation"
    shape = op.operands[0].shape if op.operands else ()
    if (op.has(Trait.REDUCES) or op.code in _UP_TO_RANK_4) and len(shape) > 4:
        return "more than 4 dimensions"
    if op.code == "CONV_2D" and shape[-1:] != op.operands[1].shape[-1:]:
        return "groups"
    if op.code == "ROPE" and (op.option("mode") or math.prod(op.operands[1].shape[:-1]) > 1):
        return "GPT-J pairs, or a table row for each position"
    if op.has(Trait.REDUCES) and len(shape) == 4:
        made = op.outputs[0].shape
        if len(made) in (2, 3) and made not in ((shape[0], shape[3]), shape[:3]):
            return "these axes without keep_dims"
    return None
