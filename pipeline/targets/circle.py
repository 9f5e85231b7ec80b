"""ONE's scheme for NPU back ends: uint8 and int16, for weights and activations alike."""

from pipeline.graph import DType, Format
from pipeline.targets.rule import Rule, Tie, rows
from pipeline.targets.target import Granularity, Target

# The table of ONE's QuantizeWithMinMax pass.
ONE_RULES = {
    **rows("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV", Rule()),
    **rows(
        """ABS ADD ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND
        BROADCAST_TO CAST COS CUMSUM DEPTH_TO_SPACE DIV ELU EMBEDDING_LOOKUP EQUAL EXP EXPAND_DIMS
        FILL GATHER_ND GELU GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION L2_POOL_2D LEAKY_RELU
        LESS LESS_EQUAL LOCAL_RESPONSE_NORMALIZATION LOG LOG_SOFTMAX MATRIX_DIAG MATRIX_SET_DIAG
        MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PAD POW RANK REDUCE_MAX
        REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESIZE_BILINEAR
        RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2 ROPE ROUND RSQRT SCATTER_ND SEGMENT_SUM
        SELECT SELECT_V2 SHAPE SIGN SIN SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SQRT SQUARE
        SQUARED_DIFFERENCE SQUEEZE SUB SUM TILE TOPK_V2 UNIQUE ZEROS_LIKE""",
        Rule(),
    ),
    "PRELU": Rule(affine=(1,)),
    "RMS_NORM": Rule(affine=(1,)),
    "INSTANCE_NORM": Rule(affine=(1, 2)),
    "LOGISTIC": Rule(fixed={8: (1 / 256, 0), 16: (1 / 32768, 0)}),
    "TANH": Rule(fixed={8: (2 / 256, 128), 16: (1 / 32768, 0)}),
    "SOFTMAX": Rule(fixed={8: (1 / 255, 0), 16: (1 / 32767, 0)}),
    **rows("CEIL FLOOR FLOOR_DIV FLOOR_MOD", Rule(whole=True)),
    **rows("CONCATENATION ONE_HOT PACK PADV2", Rule(Tie.BACKWARD)),
    **rows("RESHAPE TRANSPOSE", Rule(Tie.BOTH)),
    "GATHER": Rule(Tie.FORWARD),
    **rows("SPLIT SPLIT_V STRIDED_SLICE UNPACK", Rule(Tie.FORWARD, strict=True)),
}

# Operators that only move values keep their input's grid, where ONE rounds a second time. A
# remainder is no whole number. ONE's verifier accepts both.
RULES = {
    **ONE_RULES,
    **rows(
        """BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE EMBEDDING_LOOKUP EXPAND_DIMS GATHER_ND
        MAX_POOL_2D MIRROR_PAD PAD RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE SPACE_TO_BATCH_ND
        SPACE_TO_DEPTH SQUEEZE TILE""",
        Rule(Tie.BOTH),
    ),
    "FLOOR_MOD": Rule(),
}

TARGET = Target(
    name="circle",
    format=Format.circle,
    runtimes="NPU back ends of Samsung ONE (not onert or circle-interpreter: see target=onert)",
    rules=RULES,
    weights={DType.uint8: DType.uint8, DType.int16: DType.int16},
    granularities={
        DType.uint8: (Granularity.channel, Granularity.layer),
        DType.int16: (Granularity.channel,),
    },
    borders=(DType.float32, DType.uint8, DType.int16),
)
