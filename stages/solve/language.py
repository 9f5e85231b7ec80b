"""The solver of experiment=llm: it measures each weight's sensitivity, chooses, and rounds."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.config import SolverConfig
from pipeline.config.language import LANGUAGE
from pipeline.config.tuning import TUNING
from pipeline.errors import UserError
from pipeline.graph import Array, Model
from pipeline.language.options import Modes, Options
from pipeline.language.rounding import EarlyWeights, rounded_in_order
from pipeline.language.score import LanguageScorer
from pipeline.language.sensitivity import divergences
from pipeline.language.texts import Texts, require_texts
from pipeline.plan.budget import Budget
from pipeline.plan.recipe import Recipe
from pipeline.plan.solution import Solution
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from stages.solve.allocation import Allocation, Sizes


@dataclass
class LanguageSolver(SolverConfig, Stage):
    """Finds the least divergence within `max_bytes`, or the smallest file within `max_kl`."""

    needs = ("model", "recipe", "data")
    makes = ("solution",)
    borrows = unkeyed = ("model.path",)

    def check(self) -> None:
        if self.max_kl is not None and not 0 < self.max_kl < math.inf:
            raise UserError(f"solver.max_kl is {self.max_kl}. Give more than 0, such as 0.1.")

    def run(self, run: Run, model: Model, recipe: Recipe, data: Texts) -> Artifacts:
        require_texts(data, "solver")
        if self.max_kl and len(data.held_back) < 2:
            raise UserError(
                f"solver.max_kl cannot be confirmed on {len(data.held_back)} held-back sample(s). "
                "Add samples, or set data.validation_path."
            )
        if (count := sum(map(len, data.fitted))) < LANGUAGE.least_tokens:
            run.note(f"{count} calibration tokens are few. About 16,000 give a better model.")
        search = _Search(run, Options(recipe, data.length), data)
        sizes = Sizes(search.options)
        if self.max_bytes is not None and sizes.least > self.max_bytes:
            raise UserError(
                f"solver.max_bytes={self.max_bytes} is out of reach: the smallest model that "
                f"solver.levels and quantize.layer_params allow takes {sizes.least} bytes."
            )
        record = run.record["solver"] = {"name": type(self).__name__, "goal": None}
        allocation = Allocation(sizes, search.divergences())
        if self.max_kl:
            record["goal"] = f"solver.max_kl={self.max_kl:g}"
            modes, recipe = self.meet_goal(
                search, allocation, LanguageScorer(model, data, run.memo)
            )
        else:
            modes = allocation.most_exact(self.max_bytes or sizes.at_bits(LANGUAGE.default_bits))
            recipe = search.rounded(modes)
        layers, shares = search.options.layers(modes), search.shares(allocation, modes)
        record["weights"] = dict(Counter(map(str, modes.values())).most_common())
        record["sensitivity"] = shares
        config = recipe.scheme.layer_config(recipe.layers(layers), self.borrowed["model.path"])
        run.write("solver/FinalConfiguration.mpq.json", config)
        budget = Budget(max_bytes=self.max_bytes)
        return {"solution": Solution(recipe, layers, None, budget, True, shares)}

    def meet_goal(
        self, search: "_Search", allocation: Allocation, scorer: LanguageScorer
    ) -> tuple[Modes, Recipe]:
        """The sum only predicts. Each try corrects it by what the real model has reached."""
        assert self.max_kl
        goal, ratio, tries = self.max_kl, 1.0, list[dict[str, Any]]()
        tried: list[Modes] = []
        best: tuple[Modes, Recipe] | None = None
        search.run.record["solver"]["tries"] = tries
        for number in range(1, LANGUAGE.goal_tries + 1):
            modes = allocation.smallest_within(LANGUAGE.goal_aim * goal / ratio, self.max_bytes)
            if not best and (modes in tried or number == LANGUAGE.goal_tries):
                modes = allocation.most_exact(self.max_bytes)
            size = allocation.sizes.weights(modes)
            if modes in tried or (best and size >= allocation.sizes.weights(best[0])):
                break
            tried.append(modes)
            recipe = search.rounded(modes)
            result = recipe.build(search.options.layers(modes))
            error = scorer.score(result, recipe.scheme.target.runtime)
            predicted = allocation.predicted(modes)
            tries.append({"weight_bytes": int(size), "predicted_kl": predicted, "kl": error["kl"]})
            reached = error["kl"] + TUNING.goal_margin * error["kl_standard_error"]
            best = (modes, recipe) if reached <= goal else best
            if LANGUAGE.goal_slack * goal <= reached <= goal:
                break
            ratio = max(reached, 1e-12) / max(predicted, 1e-12)
        if best:
            return best
        remedy = "solver.max_bytes" if self.max_bytes else "the widths in solver.levels"
        raise UserError(
            f"solver.max_kl={goal:g} is out of reach: the most exact model that is allowed has "
            f"a divergence of {min(x['kl'] for x in tries):.3g}, and a goal keeps a margin. "
            f"Raise the goal, or {remedy}."
        )


class _Search:
    """Measures and rounds, by way of the cache."""

    def __init__(self, run: Run, options: Options, texts: Texts) -> None:
        self.run, self.options, self.texts = run, options, texts.fitted
        self.compensate = options.recipe.rounding.compensate
        self.early = EarlyWeights(options.program, self.texts, run.memo)

    def divergences(self) -> dict[int, Array]:
        known = self.options.modes

        def measure() -> Arrays:
            if all(len(modes) == 1 for modes in known.values()):
                return {str(at): np.zeros(1) for at in range(len(known))}
            found = divergences(self.early, self.texts, self.options, compensate=self.compensate)
            return {str(at): found[key] for at, key in enumerate(known)}

        kept = self.run.memo(measure, "sensitivity", shared=True)
        return {key: kept[str(at)] for at, key in enumerate(known)}

    def rounded(self, modes: Modes) -> Recipe:
        if not self.compensate:
            return self.options.recipe
        weights = rounded_in_order(self.early, self.texts, modes, self.run.memo)
        return self.options.recipe_with(modes, weights)

    def shares(self, allocation: Allocation, modes: Modes) -> dict[str, dict[str, float]]:
        """By its first layer, each weight's share of the predicted divergence."""
        total = allocation.predicted(modes)
        return {
            self.options.uses[key][0].layer: {"weights": allocation.predicted({key: mode}) / total}
            for key, mode in modes.items()
            if total
        }
