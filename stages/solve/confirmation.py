"""Holds a choice to the goal, with a margin for the samples that a run has not seen.

A goal on the mean error is pooled: it is judged by all the samples, and not by each part alone.
After a SOFTMAX, a few samples make most of that error. So the mean of twenty is off by half from
one draw to the next, and a margin on it would decide the result by chance.
"""

from typing import TYPE_CHECKING

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.plan.recipe import Layers
from stages.solve.evaluator import Evaluator

if TYPE_CHECKING:
    from stages.solve.search import Search


def clears_margin(search: "Search", evaluator: Evaluator, layers: Layers) -> bool:
    assert search.goal is not None
    if _is_pooled(search):
        return _clears_pooled(search, evaluator, layers)
    goal, score, calibrates = search.goal, evaluator.score(layers), evaluator is search.calibration
    exempt = search.data.validation is None or (calibrates and not goal.heavy_tailed)
    if exempt or not goal.met(score, evaluator):
        return goal.met(score, evaluator)
    simulated = evaluator if calibrates else search.held_back
    margin = goal.margin(simulated.score(layers), simulated, search.calibration.score(layers))
    if goal.met(score, evaluator, margin):  # This saves scoring the widest model.
        return True
    most = goal.largest_margin(search.ends if calibrates else simulated)
    return goal.met(score, evaluator, np.minimum(margin, most))


def misses_held_back(search: "Search", layers: Layers) -> bool:
    """Whether the held-back samples alone show that a choice cannot pass."""
    missed = search.data.validation is not None and search.shortfall(search.held_back, layers) > 0
    return missed and not is_hard_draw(search)


def _is_pooled(search: "Search") -> bool:
    """Whether the goal is on the mean error, and the held-back samples are a draw from the rest."""
    ours, held = search.data.calibration, search.data.validation
    on_mean = search.goal is not None and search.goal.key in ("max_error", "qerror_ratio")
    return on_mean and ours is not None and held is not None and ours.read is held.read


def _clears_pooled(search: "Search", evaluator: Evaluator, layers: Layers) -> bool:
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
    if not _is_pooled(search):
        return False
    widest = search.uniform(search.finest_offered)
    missed = search.shortfall(search.held_back, widest) > 0
    return missed and _clears_pooled(search, search.calibration, widest)
