"""Judges a goal on the mean error by all the samples that were split, and not by each part alone.

After a SOFTMAX, a few samples make most of that error. So the mean of twenty is off by half from
one draw to the next, and a margin on it would decide the result by chance.
"""

from typing import TYPE_CHECKING

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.plan.recipe import Layers

if TYPE_CHECKING:
    from stages.solve.search import Evaluator, Search


def is_pooled(search: "Search") -> bool:
    """Whether the goal is on the mean error, and the held-back samples are a draw from the rest."""
    ours, held = search.data.calibration, search.data.validation
    on_mean = search.goal is not None and search.goal.key in ("max_error", "qerror_ratio")
    return on_mean and ours is not None and held is not None and ours.read is held.read


def clears(search: "Search", evaluator: "Evaluator", layers: Layers) -> bool:
    """Hold a choice to all the samples together, or to the held-back ones with a small margin."""
    goal = search.goal
    assert goal is not None
    if evaluator is search.calibration:
        sides = search.calibration, search.held_back
        return bool(np.vstack([goal.excess(x.score(layers), x) for x in sides]).mean() <= 0)
    score = evaluator.score(layers)
    margin = np.minimum(goal.margin(score, evaluator, score), TUNING.pooled_margin * score.mae)
    if goal.met(score, evaluator, margin):  # This saves scoring the widest model.
        return True
    capped = np.minimum(margin, goal.largest_margin(search.held_back))
    return goal.met(score, evaluator, capped) or is_hard_draw(search)


def is_hard_draw(search: "Search") -> bool:
    """Whether the widest choice misses the goal on the held-back samples, and meets it on all."""
    widest = search.uniform(search.finest_offered)
    missed = is_pooled(search) and search.shortfall(search.held_back, widest) > 0
    return missed and clears(search, search.calibration, widest)
