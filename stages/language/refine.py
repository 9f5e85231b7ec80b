"""The refine stage of experiment=llm."""

from dataclasses import dataclass, replace

from pipeline.config import RefineConfig
from pipeline.config.language import LANGUAGE
from pipeline.language.options import Options
from pipeline.language.rescaling import measure_factors, rescaled
from pipeline.language.texts import Texts, require_texts, some_of
from pipeline.plan.recipe import Recipe, Rounding
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage


@dataclass
class LanguageRefine(RefineConfig, Stage):
    """This stage rescales the weights' columns. The solver rounds them, once it has their modes."""

    needs = ("recipe", "data")
    makes = ("recipe",)

    def run(self, run: Run, recipe: Recipe, data: Texts) -> Artifacts:
        require_texts(data, "refine")
        if self.equalize:
            options = Options(recipe, data.length)

            def measure() -> Arrays:
                modes = {key: options.usual(key) for key in options.modes}
                modes = {key: mode for key, mode in modes.items() if mode.weights.bits <= 8}
                texts = some_of(data.fitted, LANGUAGE.rescale_tokens)
                return measure_factors(options.program, texts, modes)

            factors = run.memo(measure, "factors", shared=True)
            recipe = replace(recipe, model=rescaled(recipe.model, options.program, factors))
            run.record["refine"] = {"rescaled_inputs": len(factors)}
        return {"recipe": replace(recipe, rounding=Rounding(self.rounding), refined=True)}
