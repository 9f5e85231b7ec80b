"""What the dump stage is asked to write."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from pipeline.engine.score import Score
from pipeline.plan.budget import Budget
from pipeline.plan.recipe import Layers, Recipe


@dataclass(frozen=True)
class ErrorLimit:
    """A solver's goal, as a bound on one figure of the written model's score."""

    goal: str
    """The goal as the user set it, such as `solver.max_error=0.01`."""
    figure: Literal["mae", "worst_sqnr_db", "drop", "agreement"]
    bound: float

    def missed(self, score: Score) -> bool:
        sign = 1 if self.figure in ("mae", "drop") else -1
        excess = sign * (getattr(score, self.figure) - self.bound)
        return not excess <= 1e-9 * abs(self.bound) + 1e-12 * (self.figure == "drop")


@dataclass(frozen=True)
class Solution:
    """A solution is a recipe with its choice of modes, and what the result must achieve."""

    recipe: Recipe | None = None
    """None if the run only edits a model that is already quantized."""
    layers: Layers = field(default_factory=dict)
    limit: ErrorLimit | None = None
    budget: Budget = field(default_factory=Budget)
    by_sensitivity: bool = False
    """Whether the solver weighs each layer's noise against its cost."""
    sensitivity: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By layer, its shares of the outputs' noise, if the solver measured them."""
