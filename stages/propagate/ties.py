"""The propagate stage."""

from dataclasses import dataclass, replace

from pipeline.config import PropagateConfig
from pipeline.formats.samples import Data
from pipeline.plan.recipe import Recipe
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from stages.propagate.trained import with_trained_grids


@dataclass
class Propagate(PropagateConfig, Stage):
    """Sets how every plan of the recipe, a solver's candidates too, ties its grids."""

    needs = ("recipe", "data")
    makes = ("recipe",)

    def run(self, run: Run, recipe: Recipe, data: Data) -> Artifacts:
        state = data.scoring.task.state if data.scoring else {}
        recipe = with_trained_grids(recipe)
        if recipe.trained:
            run.note("The model was trained for quantization, so it keeps its grids, unrefined.")
        return {"recipe": replace(recipe, propagation=self.mode, state=state)}
