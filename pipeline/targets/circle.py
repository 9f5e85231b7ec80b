"""ONE's scheme for NPU back ends: uint8 and int16, for weights and activations alike."""

from dataclasses import replace
from typing import Self

from pipeline.graph import DType, Format, Granularity, Mode, Model, Operator
from pipeline.graph.mode import FLOAT, UINT8, weights_only
from pipeline.rewrite.base import Rewrite
from pipeline.rewrite.spelling import lookups_to_gathers
from pipeline.targets.blocks import GGML_KERNELS, GGML_LEVELS, bare_ggml_products
from pipeline.targets.kernel import Kernel, Tie, merged, rows
from pipeline.targets.target import Target

INT16 = Mode(DType.int16, DType.int16)
MODES = UINT8, INT16

W4A16 = Mode(DType.int16, DType.uint4)
"""4-bit weights as TICO writes them: unsigned, with a zero point for each channel."""

# The table of ONE's QuantizeWithMinMax pass.
ONE_KERNELS = {
    **rows("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV", Kernel(), *MODES, W4A16),
    **rows(
        """ABS ADD ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND
        BROADCAST_TO CAST COS CUMSUM DEPTH_TO_SPACE DIV ELU EQUAL EXP EXPAND_DIMS
        FILL GATHER_ND GELU GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION L2_POOL_2D LEAKY_RELU
        LESS LESS_EQUAL LOCAL_RESPONSE_NORMALIZATION LOG LOG_SOFTMAX MATRIX_DIAG MATRIX_SET_DIAG
        MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PAD POW RANK REDUCE_MAX
        REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESIZE_BILINEAR
        RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2 ROPE ROUND RSQRT SCATTER_ND SEGMENT_SUM
        SELECT SELECT_V2 SHAPE SIGN SIN SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQRT SQUARE
        SQUARED_DIFFERENCE SQUEEZE SUB SUM TILE TOPK_V2 UNIQUE ZEROS_LIKE""",
        Kernel(),
        *MODES,
    ),
    **rows("PRELU RMS_NORM", Kernel(affine=(1,)), *MODES),
    **rows("INSTANCE_NORM", Kernel(affine=(1, 2)), *MODES),
    **rows("LOGISTIC", Kernel(fixed={8: (1 / 256, 0), 16: (1 / 32768, 0)}), *MODES),
    **rows("TANH", Kernel(fixed={8: (2 / 256, 128), 16: (1 / 32768, 0)}), *MODES),
    **rows("SOFTMAX", Kernel(fixed={8: (1 / 255, 0), 16: (1 / 32767, 0)}), *MODES),
    **rows("CEIL FLOOR FLOOR_DIV FLOOR_MOD", Kernel(whole=True), *MODES),
    **rows("CONCATENATION ONE_HOT PACK PADV2", Kernel(tie=Tie.BACKWARD), *MODES),
    **rows("RESHAPE TRANSPOSE", Kernel(tie=Tie.BOTH), *MODES),
    **rows("EMBEDDING_LOOKUP GATHER", Kernel(tie=Tie.FORWARD), *MODES),
    **rows("SPLIT SPLIT_V STRIDED_SLICE UNPACK", Kernel(tie=Tie.FORWARD, strict=True), *MODES),
}

# Operators that only move values keep their input's grid, where ONE rounds a second time. A
# remainder is no whole number. ONE's verifier accepts both.
KERNELS = {
    **ONE_KERNELS,
    **rows(
        """BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE EXPAND_DIMS GATHER_ND
        MAX_POOL_2D MIRROR_PAD PAD RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE SPACE_TO_BATCH_ND
        SPACE_TO_DEPTH SQUEEZE TILE""",
        Kernel(tie=Tie.BOTH),
        *MODES,
    ),
    **rows("FLOOR_MOD", Kernel(), *MODES),
}

# The table of ONE's QuantizeWeights pass.
_WEIGHTS_ONLY = rows(
    "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED",
    Kernel(),
    *map(weights_only, (DType.int8, DType.int4, DType.int16)),
)


class Circle(Target):
    """This target writes Circle files with ONE's kernel table, and judges them by simulation."""

    name = "circle"
    format = Format.circle
    runtimes = "NPU back ends of Samsung ONE (not onert or circle-interpreter)"
    kernels = merged(KERNELS, _WEIGHTS_ONLY, GGML_KERNELS)
    levels = {8: UINT8, "w4a16": W4A16, 16: INT16, **GGML_LEVELS}
    granularities = {
        DType.uint8: (Granularity.channel, Granularity.layer),
        DType.int16: (Granularity.channel,),
    }
    io_types = DType.float32, DType.uint8, DType.int16
    # ONE cannot import EMBEDDING_LOOKUP.
    export_rewrites: tuple[Rewrite, ...] = lookups_to_gathers, bare_ggml_products

    def configured(self, *, one_compatible: bool, tied_max_pool: bool) -> Self:
        target = self.with_kernels(ONE_KERNELS) if one_compatible else self
        return Target.configured(target, one_compatible=one_compatible, tied_max_pool=tied_max_pool)

    def resolve(self, op: Operator, wanted: Mode) -> Mode:
        """Blocks are for onert, which misreads weights by channel, so float stands in for them."""
        mode = super().resolve(op, wanted)
        return FLOAT if wanted.block and not mode.block else mode

    def with_fused_tanh(self, kernel: Kernel, mode: Mode) -> Kernel | None:
        return replace(kernel, fixed=ONE_KERNELS["TANH"][UINT8].fixed)

    def check_requantized(self, model: Model) -> None:
        """ONE's Requantize keeps LiteRT's operators and fixed grids, which this table lacks."""
