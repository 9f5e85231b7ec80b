"""The `data` group."""

from dataclasses import dataclass

from pipeline.config.base import StageConfig


@dataclass
class DataConfig(StageConfig):
    path: str | None = "${model.data}"
    validation_path: str | None = None
    holdout: float = 0.2
    seed: int = "${seed}"  # type: ignore[assignment]
