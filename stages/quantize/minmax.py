"""The stage of QuantizeWithMinMax: integer weights and activations, from the calibrated ranges."""

from dataclasses import dataclass

from pipeline.graph import Model
from pipeline.plan.ranges import Ranges
from pipeline.plan.recipe import Recipe
from pipeline.plan.scheme import Scheme
from pipeline.run import Run
from pipeline.stage import Artifacts
from pipeline.targets import Target
from stages.quantize.chain import Chain


@dataclass
class QuantizeWithMinMax(Chain):
    """`finish` runs the algorithms of `quantize.then` on the integer model."""

    checks = ("model", "target")
    needs = ("model", "target", "ranges")
    makes = ("recipe", "finish")

    def check(self, model: Model, target: Target) -> None:
        self.check_steps(model, target)

    def run(self, run: Run, model: Model, target: Target, ranges: Ranges) -> Artifacts:
        recipe = Recipe(model, Scheme.of(self, model, target), ranges)
        return {"recipe": recipe, "finish": self.finish(run, target)}
