"""The typed config: one dataclass for each group. docs/config.md explains the keys."""

from dataclasses import asdict, dataclass, field
from enum import auto
from typing import Any

from pipeline.choice import Choice
from pipeline.graph import DType
from pipeline.targets import Granularity


class Algorithm(Choice):
    """CircleQuantizer's algorithms."""

    QuantizeDequantizeWeights = auto()
    QuantizeWithMinMax = auto()
    Requantize = auto()
    CopyQuantParam = auto()
    ForceQuantParam = auto()
    ConvertToFakeQuantizedModel = auto()
    QuantizeWeights = auto()


class TargetName(Choice):
    auto = 1
    circle = 2
    litert = 3
    onert = 4


class CalibrationMode(Choice):
    minmax = auto()
    percentile = auto()
    moving_average = auto()


class Propagation(Choice):
    full = auto()
    forward = auto()
    none = auto()


class Side(Choice):
    """Which end of the graph bisection widens."""

    auto = 1
    front = 2
    back = 3


@dataclass
class StageConfig:
    _target_: str = ""
    enabled: bool = True


@dataclass
class JobConfig(StageConfig):
    stages: list[str] | None = None
    """The groups whose stages run; None for all."""


@dataclass
class ModelConfig:
    path: str = "???"
    data: str | None = None


@dataclass
class LoadConfig(StageConfig):
    path: str = "${model.path}"


@dataclass
class TargetConfig(StageConfig):
    name: TargetName = TargetName.auto


@dataclass
class DataConfig(StageConfig):
    path: str | None = "${model.data}"
    validation_path: str | None = None
    holdout: float = 0.2
    seed: int = "${seed}"  # type: ignore[assignment]


@dataclass
class QuantizeConfig(StageConfig):
    algorithm: Algorithm = Algorithm.QuantizeWithMinMax
    then: list[Algorithm] = field(default_factory=list)
    input_model_dtype: DType = DType.float32
    output_model_dtype: DType | None = None
    granularity: Granularity | None = None
    tensor_names: list[str] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)
    zero_points: list[int] = field(default_factory=list)
    layer_params: list[Any] = field(default_factory=list)
    src_tensor_names: list[str] = field(default_factory=list)
    dst_tensor_names: list[str] = field(default_factory=list)
    input_type: Any = None
    output_type: Any = None
    TF_style_maxpool: bool = False
    save_min_max: bool = False
    quant_config: str | None = None
    weight_bits: int = 8
    allow_float: bool = True
    guards: bool = True


@dataclass
class CalibrateConfig(StageConfig):
    mode: CalibrationMode = CalibrationMode.minmax
    min_percentile: float = 1.0
    max_percentile: float = 99.0
    moving_avg_batch: int = 16
    moving_avg_const: float = 0.1
    rounded_weights: bool = False
    recorded: bool = "${dump.recorded}"  # type: ignore[assignment]
    quantize: QuantizeConfig = "${quantize}"  # type: ignore[assignment]


@dataclass
class PropagateConfig(StageConfig):
    mode: Propagation = Propagation.full


@dataclass
class RefineConfig(StageConfig):
    levels: list[Any] | None = "${solver.levels}"  # type: ignore[assignment]


@dataclass
class SolverConfig(StageConfig):
    """The keys that every solver has, so that one sweep can cover several solvers."""

    searches: bool = True
    qerror_ratio: float | None = None
    max_error: float | None = None
    min_sqnr_db: float | None = None
    max_top1_drop: float | None = None
    metric: str | None = None
    max_metric_drop: float | None = None
    max_wide_share: float | None = None
    max_bytes: int | None = None
    max_activation_bytes: int | None = None
    levels: list[Any] | None = None
    side: Side = Side.auto
    visq_file: str | None = None
    cost_table: str | None = None
    intermediate_models: bool = "${dump.intermediate_models}"  # type: ignore[assignment]


@dataclass
class DumpConfig(StageConfig):
    min_sqnr_db: float | None = 10.0
    recorded: bool = False
    intermediate_models: bool = False


@dataclass
class CacheConfig:
    enabled: bool = True
    dir: str | None = None
    max_bytes: int = 2 * 2**30


def schema() -> dict[str, Any]:
    """The root config. Stages that revise one artifact run in this order.

    `job` and `solver` stay open, so that a YAML file can add its class's own keys. They are
    checked against that class when the stage is made.
    """
    return {
        "job": asdict(JobConfig()),
        "model": ModelConfig,
        "load": LoadConfig,
        "target": TargetConfig,
        "data": DataConfig,
        "calibrate": CalibrateConfig,
        "quantize": QuantizeConfig,
        "propagate": PropagateConfig,
        "refine": RefineConfig,
        "solver": asdict(SolverConfig()),
        "dump": DumpConfig,
        "cache": CacheConfig,
        "seed": 0,
        "threads": None,
    }
