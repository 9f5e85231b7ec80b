"""What the dump stage is asked to write."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pipeline.engine.score import Score
from pipeline.graph import Model
from pipeline.plan.recipe import Layers, Recipe


@dataclass(frozen=True)
class Solution:
    recipe: Recipe | None = None
    """None if the algorithm works on the loaded model alone."""
    layers: Layers = field(default_factory=dict)
    confirm: Callable[[Model, Score | None], None] | None = None
    """Raises an error if the written model, with this score, misses the goal."""
