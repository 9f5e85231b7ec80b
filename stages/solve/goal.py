"""What a solver must reach, and how a score is held to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from pipeline.config import SolverConfig
from pipeline.config.stages import BUDGET_KEYS, ERROR_KEYS
from pipeline.config.tuning import TUNING
from pipeline.engine.score import Score, decibels
from pipeline.errors import UserError
from pipeline.formats.samples import Data
from pipeline.graph import Array
from pipeline.plan.solution import ErrorLimit
from stages.solve.evaluator import Evaluator

DEFAULT_SQNR_DB = 20.0


@dataclass(frozen=True)
class Goal(ABC):
    """A bound on the error. `value` is that of the config key."""

    key: str
    value: float
    heavy_tailed: ClassVar[bool] = False
    """Rare samples make most of the figure, so the calibration samples need a margin too."""

    def __str__(self) -> str:
        return f"solver.{self.key}={self.value:g}"

    @abstractmethod
    def excess(self, score: Score, evaluator: Evaluator) -> Array:
        """Return [sample, condition]. The goal is met where each condition's mean is at most 0."""

    @abstractmethod
    def limit(self, evaluator: Evaluator) -> ErrorLimit:
        """The goal as a plain bound, to which the written model is held."""

    @abstractmethod
    def reached(self, score: Score, evaluator: Evaluator) -> float:
        """A round value of the key that the score meets."""

    def met(self, score: Score, evaluator: Evaluator, margin: Array | float = 0) -> bool:
        return bool(np.all(self.excess(score, evaluator).mean(0) + margin <= 0))

    def margin(self, score: Score, evaluator: Evaluator, seen: Score) -> Array:
        """Return the safety margin of each condition. `seen` is the calibration score."""
        excess = self.excess(score, evaluator)
        margin: Array = TUNING.goal_margin * excess.std(0) / np.sqrt(max(len(excess) - 1, 1))
        return margin

    def largest_margin(self, evaluator: Evaluator) -> Array:
        """Cap the margin at half of what the widest model has to spare, so it stays in reach.

        Where float is only the last resort, the widest integer model counts if it meets the goal.
        """
        search = evaluator.search
        widest = evaluator.score(search.uniform(search.finest_offered))
        widest = widest if self.met(widest, evaluator) else evaluator.widest
        half: Array = np.maximum(-self.excess(widest, evaluator).mean(0) / 2, 0)
        return half


def unseen_share(data: Data) -> float:
    """The share of noise that new data adds, from rare cases and from values beyond the ranges."""
    return TUNING.unseen_noise / data.distinct if data.distinct else 0.0


def expected_sqnr_db(scores: Sequence[Score], data: Data) -> float:
    """A bound on the worst SQNR that new data can expect, from the scores on all the samples."""
    signal, noise = (np.vstack([getattr(x, side) for x in scores]) for side in ("signal", "noise"))
    ratio = noise.mean(0) / (signal.mean(0) + 1e-30)
    error = (noise - ratio * signal).std(0) / np.sqrt(len(noise))
    bound = noise.mean(0) * (1 + unseen_share(data)) + error
    return float(decibels(signal.mean(0), bound).min())


def _errors(score: Score) -> Array:
    errors: Array = score.absolute.mean(1, keepdims=True)
    return errors


def _rounded_up(value: float) -> float:
    return float(f"{max(value, 0) * 1.005:.3g}")


class MaxError(Goal):
    def excess(self, score: Score, evaluator: Evaluator) -> Array:
        return _errors(score) - self.value

    def limit(self, evaluator: Evaluator) -> ErrorLimit:
        return ErrorLimit(str(self), "mae", self.value)

    def reached(self, score: Score, evaluator: Evaluator) -> float:
        return _rounded_up(score.mae)


class ErrorRatio(Goal):
    """ONE's goal puts the MAE a share of the way from the wide model's to the narrow model's."""

    def excess(self, score: Score, evaluator: Evaluator) -> Array:
        narrow, wide = _errors(evaluator.narrow), _errors(evaluator.wide)
        if wide.mean() >= narrow.mean():
            return _errors(score) - narrow
        excess: Array = _errors(score) - (self.value * narrow + (1 - self.value) * wide)
        return excess

    def limit(self, evaluator: Evaluator) -> ErrorLimit:
        narrow, wide = evaluator.narrow.mae, evaluator.wide.mae
        return ErrorLimit(str(self), "mae", narrow - (1 - self.value) * max(narrow - wide, 0))

    def reached(self, score: Score, evaluator: Evaluator) -> float:
        narrow, wide = evaluator.narrow.mae, evaluator.wide.mae
        return min(_rounded_up((score.mae - wide) / (narrow - wide)), 1) if wide < narrow else 1


class MinSqnr(Goal):
    heavy_tailed = True

    def margin(self, score: Score, evaluator: Evaluator, seen: Score) -> Array:
        """One standard error of the set that spreads more, and room for what neither set holds."""
        spreads = [self.excess(each, evaluator).std(0) for each in (score, seen)]
        error = np.maximum(*spreads) / np.sqrt(max(len(score.noise) - 1, 1))
        noise = score.noise.mean(0) / (score.signal.mean(0) + 1e-30)
        margin: Array = error + noise * unseen_share(evaluator.search.data)
        return margin

    def excess(self, score: Score, evaluator: Evaluator) -> Array:
        excess: Array = score.noise - score.signal * 10 ** (-self.value / 10)
        excess /= score.signal.mean(0) + 1e-30
        return excess

    def limit(self, evaluator: Evaluator) -> ErrorLimit:
        return ErrorLimit(str(self), "worst_sqnr_db", self.value)

    def reached(self, score: Score, evaluator: Evaluator) -> float:
        return math.floor(10 * score.worst_sqnr_db) / 10


class Drop(Goal):
    """Bounds the loss of top-1 accuracy, or of the user's metric."""

    def excess(self, score: Score, evaluator: Evaluator) -> Array:
        if not score.hits.size:
            raise UserError(
                f"{self} needs one integer class label for each sample, under 'labels', and a "
                "model whose first output scores the classes."
            )
        if self.key == "max_top1_drop" and score.hits[:, 0].mean() <= min(self.value, 0.05):
            raise UserError(
                f"{self} would pass any model: the float model's top-1 is only "
                f"{score.hits[:, 0].mean():.1%}. Check that the labels count from 0."
            )
        excess: Array = score.hits[:, :1] - score.hits[:, 1:] - self.value
        return excess

    def limit(self, evaluator: Evaluator) -> ErrorLimit:
        self.excess(evaluator.narrow, evaluator)  # It refuses samples without labels.
        return ErrorLimit(str(self), "drop", self.value)

    def reached(self, score: Score, evaluator: Evaluator) -> float:
        return _rounded_up(score.drop)


class Agreement(Goal):
    """Bounds the share of the float model's decisions that are kept. It needs no labels."""

    def excess(self, score: Score, evaluator: Evaluator) -> Array:
        if math.isnan(score.agreement):
            raise UserError(
                f"{self} needs a first output that scores classes, or raw scores or detections."
            )
        return self.value - score.agreed[:, None]

    def limit(self, evaluator: Evaluator) -> ErrorLimit:
        self.excess(evaluator.narrow, evaluator)  # It refuses outputs without decisions.
        return ErrorLimit(str(self), "agreement", self.value)

    def reached(self, score: Score, evaluator: Evaluator) -> float:
        return math.floor(1000 * score.agreement) / 1000


_KINDS = dict(zip(ERROR_KEYS, (ErrorRatio, MaxError, MinSqnr, Drop, Drop, Agreement), strict=True))


def goal_of(config: SolverConfig) -> Goal | None:
    """The error goal that the user set."""
    if config.max_kl is not None:
        raise UserError(
            "solver.max_kl is the goal of a language model. Use it with experiment=llm."
        )
    given = {key: getattr(config, key) for key in (*ERROR_KEYS, *BUDGET_KEYS)}
    given = {key: value for key, value in given.items() if value is not None}
    for key, value in given.items():
        share = key in ("qerror_ratio", "max_wide_share", "max_top1_drop", "min_agreement")
        if not np.isfinite(value) or (key != "min_sqnr_db" and value < 0) or (share and value > 1):
            raise UserError(f"solver.{key} is {value}. Give {'0 to 1' if share else '0 or more'}.")
    if config.min_speedup == 0:
        raise UserError("solver.min_speedup is 0. Give more than 0, or null.")
    keys = [key for key in given if key in ERROR_KEYS]
    if len(keys) > 1:
        raise UserError(f"solver.{keys[0]} and solver.{keys[1]} are both set. Set one to null.")
    if (config.metric is None) != (config.max_metric_drop is None):
        raise UserError("solver.metric and solver.max_metric_drop go together. Set both.")
    return _KINDS[keys[0]](keys[0], given[keys[0]]) if keys else None  # type: ignore[abstract]
