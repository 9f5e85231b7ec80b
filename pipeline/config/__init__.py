"""Types the config, with one dataclass for each group. docs/config.md explains the keys."""

from dataclasses import asdict
from typing import Any

from pipeline.config.base import StageConfig as StageConfig
from pipeline.config.data import DataConfig as DataConfig
from pipeline.config.quantize import Algorithm as Algorithm
from pipeline.config.quantize import QuantizeConfig as QuantizeConfig
from pipeline.config.stages import CacheConfig as CacheConfig
from pipeline.config.stages import CalibrateConfig as CalibrateConfig
from pipeline.config.stages import CalibrationMode as CalibrationMode
from pipeline.config.stages import DumpConfig as DumpConfig
from pipeline.config.stages import JobConfig as JobConfig
from pipeline.config.stages import ModelConfig as ModelConfig
from pipeline.config.stages import PropagateConfig as PropagateConfig
from pipeline.config.stages import Propagation as Propagation
from pipeline.config.stages import RangeRule as RangeRule
from pipeline.config.stages import RefineConfig as RefineConfig
from pipeline.config.stages import Side as Side
from pipeline.config.stages import SolverConfig as SolverConfig


def schema() -> dict[str, Any]:
    """Return the root config. Stages that revise one artifact run in this order.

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
