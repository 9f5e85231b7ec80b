"""What a search says when its goal is out of reach."""

import math
from typing import TYPE_CHECKING

import numpy as np

from pipeline.errors import UserError
from pipeline.graph import Model
from pipeline.plan.recipe import Layers
from pipeline.report.advice import remedies, try_next
from pipeline.report.comparison import Comparison
from pipeline.report.diagnosis import collapses, explained
from stages.solve.evaluator import Evaluator

if TYPE_CHECKING:
    from stages.solve.search import Search


def out_of_reach(search: "Search", best: Layers, evaluator: Evaluator) -> UserError:
    """Explain a missed goal. `evaluator` is the one on which the best choice does worst."""
    goal, score, result = search.goal, evaluator.score(best), search.build(best)
    assert goal is not None
    held = evaluator is not search.calibration and search.data.validation is not None
    figure = goal.limit(evaluator).figure
    verdict = (
        f"{goal} cannot be met{' within the budget' if search.budget else ''}. The best that can "
        f"be reached is {score.describe(figure)}, over the "
        f"{'held-back' if held else 'calibration'} samples."
    )
    recipe, worst = search.recipe, evaluator.scorer.parts[int(np.argmin(score.part_sqnr_db))]
    compared = Comparison(search.run, recipe.model, result, search.data.scoring, search.key(best))
    blamed = explained(compared, collapses(compared, recipe, worst, score.worst_sqnr_db))
    if goal.met(search.calibration.score(best), search.calibration) and held:
        verdict += " The calibration samples meet it, so they may be too few, or unlike those."

    def passes(model: Model) -> str | None:
        sides = dict.fromkeys((search.calibration, search.deployed))
        scores = {side: side.scorer.score(side.load(model)) for side in sides}
        met = all(goal.met(scored, side) for side, scored in scores.items())
        return scores[search.deployed].describe(figure) if met else None

    steps = remedies(search.solution(best), passes)
    accepting = f"solver.{goal.key}={goal.reached(score, evaluator):g}"
    if search.floor is not None and score.worst_sqnr_db < search.floor:
        accepting += f" dump.min_sqnr_db={math.floor(score.worst_sqnr_db)}"
    steps.append(f"{accepting}  # accepts the best")
    return UserError("\n".join([verdict, *blamed, *try_next(*steps)]))
