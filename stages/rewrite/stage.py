"""The rewrite stage."""

from dataclasses import dataclass

from pipeline.config import StageConfig
from pipeline.graph import Model
from pipeline.rewrite.base import rewritten
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target


@dataclass
class Rewrites(StageConfig, Stage):
    """Runs the target's rewrites before calibration, so that their new tensors get ranges."""

    needs = ("model", "target")
    makes = ("model",)

    def run(self, run: Run, model: Model, target: Target) -> Artifacts:
        return {"model": rewritten(model, *target.rewrites)}
