"""Types the config groups other than `data` and `quantize`."""

from dataclasses import dataclass, field
from enum import auto
from typing import Any

from pipeline.config.base import StageConfig
from pipeline.util.choice import Choice


class CalibrationMode(Choice):
    minmax = auto()
    percentile = auto()
    moving_average = auto()


class RangeRule(Choice):
    """Refinement chooses an activation's 8-bit range by one of these rules."""

    output = auto()
    percentile = auto()
    mse = auto()
    kl = auto()
    calibrated = auto()


class Propagation(Choice):
    full = auto()
    forward = auto()
    none = auto()


class Side(Choice):
    """Bisection widens the graph from this end."""

    auto = 1
    front = 2
    back = 3


class VisqMetric(Choice):
    MPEIR = auto()
    MSE = auto()
    TAE = auto()
    SRMSE = auto()


@dataclass
class JobConfig(StageConfig):
    stages: list[str] | None = None
    """The stages of these groups run, or all of them for None."""


@dataclass
class ModelConfig:
    path: str = "???"
    data: str | None = None
    input_shapes: Any = None
    """By input, or in their order, the shapes that fix their dynamic sizes."""
    batch_size: int | None = None
    """It fixes the first size of the other inputs, where that is dynamic."""
    outputs: Any = None
    """By output, its kind. The others' are inferred."""
    state: Any = None
    """By output that callers feed back, its input. None infers them."""


@dataclass
class CalibrateConfig(StageConfig):
    mode: CalibrationMode = CalibrationMode.minmax
    min_percentile: float = 1.0
    max_percentile: float = 99.0
    moving_avg_batch: int = 16
    moving_avg_const: float = 0.1
    rounded_weights: bool = False


@dataclass
class PropagateConfig(StageConfig):
    mode: Propagation = Propagation.full


@dataclass
class RefineConfig(StageConfig):
    fuse: bool = True
    equalize: bool = True
    gates: bool | None = None
    ranges: RangeRule = RangeRule.output
    percentile: float = 99.99
    rounding: bool = True
    bias_correction: bool = True
    wide_tensors: bool = True
    seed: int = "${seed}"  # type: ignore[assignment]


@dataclass
class SolverConfig(StageConfig):
    """Every solver has these keys, so that one sweep can cover several solvers."""

    searches: bool = True
    qerror_ratio: float | None = None
    max_error: float | None = None
    min_sqnr_db: float | None = None
    min_agreement: float | None = None
    max_top1_drop: float | None = None
    metric: str | None = None
    max_metric_drop: float | None = None
    max_kl: float | None = None
    max_wide_share: float | None = None
    max_bytes: int | None = None
    max_activation_bytes: int | None = None
    max_arena_bytes: int | None = None
    max_cycles: int | None = None
    max_sram_bytes: int | None = None
    min_speedup: float | None = None
    levels: Any = None
    side: Side = Side.auto
    visq_file: str | None = None
    cost_table: str | None = None


@dataclass
class DumpConfig(StageConfig):
    min_sqnr_db: float | None = 10.0
    recorded: bool = False
    intermediate_models: bool = False
    report: bool = True
    layer_errors: bool = True
    latency: bool = True
    visq: list[VisqMetric] = field(default_factory=list)
    enable_huffman_code: bool = False
    c_array: bool = False
    c_symbol: str | None = None
    c_section: str | None = None


@dataclass
class CacheConfig:
    enabled: bool = True
    dir: str | None = None
    max_bytes: int = 2 * 2**30


ERROR_KEYS = (
    "qerror_ratio",
    "max_error",
    "min_sqnr_db",
    "max_top1_drop",
    "max_metric_drop",
    "min_agreement",
)
BUDGET_KEYS = (
    "max_wide_share",
    "max_bytes",
    "max_activation_bytes",
    "max_arena_bytes",
    "max_cycles",
    "max_sram_bytes",
    "min_speedup",
)
