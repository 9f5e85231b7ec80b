"""The part of Circle that onert, Samsung's CPU runtime, computes rightly."""

from pipeline.graph import DType, Format
from pipeline.targets.rule import Rule, Tie, rows
from pipeline.targets.target import Granularity, Target

RULES = {
    **rows("ADD CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED", Rule()),
    **rows("MAX_POOL_2D RESHAPE", Rule(Tie.BOTH, strict=True)),
    "AVERAGE_POOL_2D": Rule(Tie.FORWARD, strict=True),
    "SOFTMAX": Rule(fixed={8: (1 / 256, 0)}),
}

TARGET = Target(
    name="onert",
    format=Format.circle,
    runtimes="onert's CPU back end",
    rules=RULES,
    weights={DType.uint8: DType.uint8},
    granularities={DType.uint8: (Granularity.layer,)},
    borders=(DType.float32, DType.uint8),
)
