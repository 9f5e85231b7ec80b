"""The typed config: one dataclass for each group. docs/config.md explains the keys."""

from dataclasses import asdict
from typing import Any

from pipeline.config.base import StageConfig
from pipeline.config.data import DataConfig
from pipeline.config.quantize import Algorithm, QuantizeConfig
from pipeline.config.stages import (
    CacheConfig,
    CalibrateConfig,
    CalibrationMode,
    DumpConfig,
    JobConfig,
    ModelConfig,
    PropagateConfig,
    Propagation,
    RangeRule,
    RefineConfig,
    Side,
    SolverConfig,
)

__all__ = [
    "Algorithm",
    "CacheConfig",
    "CalibrateConfig",
    "CalibrationMode",
    "DataConfig",
    "DumpConfig",
    "JobConfig",
    "ModelConfig",
    "PropagateConfig",
    "Propagation",
    "QuantizeConfig",
    "RangeRule",
    "RefineConfig",
    "Side",
    "SolverConfig",
    "StageConfig",
    "schema",
]


def schema() -> dict[str, Any]:
    """The root config. Stages that revise one artifact run in this order.

    `job`, `target` and `solver` stay open, so that a YAML file can add its class's own keys.
    They are checked against that class when the stage is made.
    """
    return {
        "job": asdict(JobConfig()),
        "model": ModelConfig,
        "load": StageConfig,
        "target": asdict(StageConfig()),
        "rewrite": StageConfig,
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
