"""The propagate stage."""

from dataclasses import dataclass, replace

from pipeline.config import PropagateConfig
from pipeline.plan.recipe import Recipe
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage


@dataclass
class Propagate(PropagateConfig, Stage):
    """Sets how every plan of the recipe, a solver's candidates too, ties its grids."""

    needs = ("recipe",)
    makes = ("recipe",)

    def run(self, run: Run, recipe: Recipe) -> Artifacts:
        return {"recipe": replace(recipe, propagation=self.mode)}
