"""The rewrite stage."""

from dataclasses import dataclass

from pipeline.config import Algorithm, StageConfig
from pipeline.graph import Model
from pipeline.rewrite.base import rewritten
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target
from pipeline.targets.portable import portable
from stages.rewrite.cleanup import CLEANUP


@dataclass
class Rewrites(StageConfig, Stage):
    """Cleans the graph and runs the target's rewrites, whose new tensors then get ranges."""

    needs = ("model", "target")
    makes = ("model",)
    borrows = ("quantize.algorithm", "quantize.guards", "quantize.allow_float", "quantize.portable")

    def run(self, run: Run, model: Model, target: Target) -> Artifacts:
        algorithm, guards, allow_float, for_onert = self.borrowed.values()
        if algorithm != Algorithm.QuantizeWithMinMax.name:  # The others take a file as it stands.
            return {"model": model}
        target = portable(target) if for_onert and guards else target
        # Without the guards, the result is to be ONE's, which quantizes the graph as it is.
        cleanup, for_speed = CLEANUP * guards, target.speed_rewrites * (guards and allow_float)
        return {"model": rewritten(model, *cleanup, *target.rewrites, *for_speed)}
