"""The stage of QuantizeWithMinMax: integer weights and activations, from the calibrated ranges."""

from dataclasses import dataclass

from pipeline.graph import Model
from pipeline.plan.ranges import Ranges
from pipeline.plan.recipe import Recipe
from pipeline.run.context import Run
from pipeline.stage import Artifacts
from pipeline.targets import Target
from stages.quantize.chain import Chain


@dataclass
class QuantizeWithMinMax(Chain):
    """This stage makes the recipe that refinement and the solver then work on."""

    borrows = ("solver.levels",)
    checks = ("model", "target")
    needs = ("model", "target", "ranges")
    makes = ("recipe", "edits")

    def check(self, model: Model, target: Target) -> None:
        self.check_algorithms(model, target)

    def run(self, run: Run, model: Model, target: Target, ranges: Ranges) -> Artifacts:
        self.declare(run)
        return {"recipe": Recipe(model, self.scheme(model, target), ranges), "edits": self.edits}
