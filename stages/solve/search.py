"""What a solver works with: it proposes modes, and the search builds and scores them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np

from pipeline.analysis.cost import cost_of
from pipeline.config.tuning import TUNING
from pipeline.engine.score import Metric, Score
from pipeline.engine.session import Session
from pipeline.engine.work import within
from pipeline.errors import UserError
from pipeline.formats.samples import Data
from pipeline.graph import FLOAT, Mode, Model
from pipeline.plan.budget import Budget
from pipeline.plan.costs import Costs
from pipeline.plan.cycles import Cycles
from pipeline.plan.fill import touches_float
from pipeline.plan.recipe import Layers, Recipe
from pipeline.plan.solution import Solution
from pipeline.rewrite.normalize import normalize
from pipeline.rounding.recipes import with_calibrated_weights
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from stages.solve.confirmation import clears_margin
from stages.solve.evaluator import Evaluator
from stages.solve.failure import out_of_reach
from stages.solve.goal import ErrorRatio, Goal
from stages.solve.hooks import Hook


@dataclass(eq=False)
class Search:
    """Builds and scores a solver's proposals, and holds them to the goal and the budget.

    A proposal, or choice, gives modes to some layers. All other layers keep the default mode.
    """

    run: Run
    reference: Model
    recipe: Recipe
    data: Data
    goal: Goal | None
    budget: Budget
    metric: Metric | None
    hooks: Sequence[Hook]
    floor: float | None
    costs: Costs
    source: Model
    revisions: tuple[str, ...] = ()
    """Names, for the cache, each change that the recipe has had since the stage was given it."""

    def __post_init__(self) -> None:
        scheme = self.recipe.scheme
        self.levels = {n: m for n, m in scheme.levels.items() if m.is_integer or scheme.allow_float}
        """The modes to choose from, by name."""
        self.offered = list(self.levels.values())
        if scheme.float_as_last_resort and not scheme.one_compatible:
            self.levels.setdefault(32, FLOAT)
        if not self.offered:
            raise UserError("solver.levels allows only float, and quantize.allow_float is false.")
        self.finest = max(self.levels.values(), key=lambda mode: mode.bits)
        self.smallest = min(self.levels.values(), key=lambda mode: mode.bits[::-1])
        four_bits = scheme.default.level in (4, "w4a16")
        preferred = scheme.default.level if four_bits else 8, 8, "w4a16", 16, *self.levels
        self.narrow = next(self.levels[level] for level in preferred if level in self.levels)
        wider = 16, "weights8", "dynamic8", "weights16"
        self.finest_offered = max(self.offered, key=lambda mode: mode.bits)
        """The mode with the most bits, leaving out float where that is only the last resort."""
        self.wide = next((self.levels[n] for n in wider if n in self.levels), self.finest_offered)
        # XNNPACK runs a result faster than its simulation, unless that has 16-bit operators.
        self.on_runtime = scheme.target.for_speed and 16 not in self.levels
        self._load = scheme.target.runtime.load if self.on_runtime else Session.simulating
        self.began = self.by_sensitivity = False
        self.sensitivity: dict[str, dict[str, float]] = {}
        self.record: dict[str, Any] = self.run.record.setdefault("solver", {})
        self.allowed = cache(self._allowed)
        self._build = lru_cache(2)(lambda items: self.recipe.build(dict(items)))
        self._known: dict[str, Arrays] = {}

    def revised(self, name: str, **changes: Any) -> "Search":
        """A search on a recipe with some other fields, such as the types at its ends."""
        recipe = replace(self.recipe, **changes)
        costs = Cycles(recipe) if isinstance(self.costs, Cycles) else self.costs
        other = replace(self, recipe=recipe, costs=costs, revisions=(*self.revisions, name))
        other.follow(self)
        return other

    def follow(self, earlier: "Search") -> None:
        """Take over what a solver has noted on the search of another form of the recipe."""
        self.began, self.by_sensitivity = earlier.began, earlier.by_sensitivity
        self.sensitivity = earlier.sensitivity

    def memo(self, compute: Callable[[], Arrays], *parts: object, on_disk: bool = True) -> Arrays:
        """Cache a measurement that depends on no goal, so that a sweep over goals shares it."""
        if (key := repr(parts)) not in self._known:
            revised = repr([self.recipe.widened, *self.revisions])
            stored = partial(self.run.memo, compute, revised, *parts, shared=True)
            self._known[key] = stored() if on_disk else compute()
        return self._known[key]

    def recipe_for(self, modes: Iterable[Mode]) -> Recipe:
        """Return the recipe, after calibrating its weights for these modes."""
        self.recipe = with_calibrated_weights(self.memo, self.recipe, self.data.calibration, modes)
        return self.recipe

    @cached_property
    def free(self) -> list[str]:
        """The layers that a solver may set, in running order."""
        recipe = self.recipe
        layers = (op.layer for op in recipe.model.operators if touches_float(op))
        taken = recipe.layers({})
        return [name for name in dict.fromkeys(layers) if name not in taken]

    def _allowed(self, mode: Mode) -> set[str]:
        """List the free layers that may have a mode, which must not make one float unasked."""
        recipe, layers = self.recipe, set(self.free)
        if not all(level.is_integer for level in self.offered) or mode == FLOAT:
            return layers
        return layers - {
            op.layer
            for op in recipe.model.operators
            if touches_float(op) and recipe.resolve(op, mode) == FLOAT
        }

    def choice(self, wanted: Layers) -> dict[str, Mode]:
        """Keep those of the wanted modes that are allowed and not the default.

        Layers that share a weight get one mode, the most exact that is wanted for any of them.
        """
        modes, default = dict(wanted), self.recipe.scheme.default
        for group in self.sharing:
            if asked := [wanted[name] for name in group if name in wanted]:
                modes |= dict.fromkeys(group, max(asked, key=lambda mode: mode.bits))
        return {name: m for name, m in modes.items() if m != default and name in self.allowed(m)}

    @cached_property
    def sharing(self) -> list[list[str]]:
        """The groups of free layers that read one weight. ONE sets each layer on its own."""
        weights = () if self.recipe.scheme.one_compatible else self.recipe.weights.values()
        free = set(self.free)
        groups = ([op.layer for op in w.uses if op.layer in free] for w in dict.fromkeys(weights))
        return [group for group in groups if len(group) > 1]

    def uniform(self, mode: Mode) -> dict[str, Mode]:
        return self.choice(dict.fromkeys(self.free, mode))

    @staticmethod
    def key(layers: Layers) -> str:
        return repr(sorted(layers.items()))

    def build(self, layers: Layers) -> Model:
        self.recipe_for(dict.fromkeys(layers.values()))
        return self._build(tuple(layers.items()))

    @cached_property
    def calibration(self) -> Evaluator:
        """Scores choices on the calibration samples, which guide the search."""
        samples = self.data.calibration or self.data.validation
        if samples is None:
            raise UserError(
                "A solver needs samples to measure the error. Set data.path, or use solver=none "
                "to quantize from the model's recorded ranges alone."
            )
        return Evaluator(self, "search", samples, self._load)

    @cached_property
    def ends(self) -> Evaluator:
        """Scores the narrowest and the widest choice: on a few samples, where that is enough."""
        samples = self.calibration.scorer.samples
        few = within(TUNING.ends_work, self.reference, samples, TUNING.min_ends_samples)
        exact = not self.by_sensitivity or isinstance(self.goal, ErrorRatio)
        same = exact or len(few) == len(samples)
        return self.calibration if same else Evaluator(self, "ends", few, self._load)

    @cached_property
    def held_back(self) -> Evaluator:
        """Scores choices on the held-back samples."""
        if self.data.validation is None:
            return self.calibration
        return Evaluator(self, "held back", self.data.validation, self._load)

    @cached_property
    def deployed(self) -> Evaluator:
        """Runs choices on the target's runtime, with the held-back samples."""
        runtime = self.recipe.scheme.target.runtime
        if runtime.is_simulated or self.on_runtime:
            return self.held_back
        return Evaluator(self, "runtime", self.held_back.scorer.samples, runtime.load)

    def _measure(self, layers: Layers, of: Callable[[Model], Any], *name: str) -> dict[str, float]:
        """Some figures of a choice's model, which is built only if no cache has them."""
        figures = self.memo(lambda: of(self.build(layers)), *name, self.key(layers))
        return {label: np.asarray(x).item() for label, x in figures.items()}

    def spent(self, layers: Layers) -> dict[str, float]:
        budget = self.budget

        def measure(model: Model) -> dict[str, float]:
            timed = budget.min_speedup is not None
            share = self.cost(model) / self.float_cost if timed else 0
            return budget.spent(model, self.recipe.scheme.target.runtime, share)

        parts = "spent", *budget.limits, repr(self.costs)
        return self._measure(layers, measure, *parts) if budget else {}

    def cost(self, model: Model) -> float:
        return self.costs.total(model, self.recipe.scheme.target)

    @cached_property
    def float_cost(self) -> float:
        """The cost of the source, which no rewrite has made faster."""
        return max(self.cost(normalize(self.source)), 1e-9)

    def over_budget(self, layers: Layers) -> list[str]:
        return self.budget.broken(self.spent(layers))

    def require_room(self, narrowest: Layers) -> None:
        if broken := self.over_budget(narrowest):
            raise UserError(
                f"The budget cannot be met. The narrowest model takes {' and '.join(broken)}. "
                "Set the budget to that."
            )

    def begin(self) -> None:
        """Measure both ends of the search, and tell the hooks."""
        self.began = True
        narrow, wide = self.ends.narrow.mae, self.ends.wide.mae
        self.record |= {"narrow_mae": narrow, "wide_mae": wide}
        for hook in self.hooks:
            hook.begin_solver(narrow, wide)

    def step(self, layers: Layers) -> Score:
        """Score a choice as one iteration."""
        for hook in self.hooks:
            hook.begin_iteration()
        for hook in self.hooks:
            hook.quantized(lambda: self.build(layers))
        score = self.calibration.score(layers)
        for hook in self.hooks:
            hook.end_iteration(self.recipe.layers(layers), score.mae)
        self.record.setdefault("steps", []).append(self.figures(layers))
        return score

    def figures(self, layers: Layers) -> dict[str, float]:
        """A choice's error in the search, and its cost."""

        def measure(model: Model) -> dict[str, float]:
            return vars(cost_of(model)) | self.costs.figures(model, self.recipe.scheme.target)

        cost = self._measure(layers, measure, "cost", repr(self.costs))
        score = self.calibration.score(layers)
        return {"mae": score.mae, "worst_output_sqnr_db": score.worst_sqnr_db, **cost}

    def cycles(self, layers: Layers) -> float:
        return self._measure(layers, lambda model: {"cycles": self.cost(model)}, "cycles")["cycles"]

    def meets(self, layers: Layers, *, deployed: bool = True) -> bool:
        """Whether a choice reaches the goal in the search, and then on the held-back samples.

        The target's runtime comes last, and only if `deployed` is set.
        """
        evaluators = [self.calibration, self.held_back, *([self.deployed] if deployed else [])]
        return all(clears_margin(self, evaluator, layers) for evaluator in evaluators)

    def settle(self, *tried: Layers) -> Layers:
        """Return the best tried choice if it lacks only the margin, or raise the goal's failure."""

        def distance(layers: Layers) -> tuple[float, float]:
            short = self.shortfall(self.calibration, layers)
            return (short, 0) if short > 0 else (0, self.shortfall(self.held_back, layers))

        best = min([x for x in tried if not self.over_budget(x)] or tried, key=distance)
        worst = max(self.calibration, self.deployed, key=lambda x: self.shortfall(x, best))
        if self.shortfall(worst, best) > 0:
            raise out_of_reach(self, best, worst)
        if not self.meets(best):
            self.run.note(
                f"{self.goal} is met, but by less than the margin for "
                f"{len(self.deployed.scorer.samples)} held-back samples."
            )
        return best

    def solution(self, layers: Layers) -> Solution:
        recipe = self.recipe_for(dict.fromkeys(layers.values()))
        return Solution(recipe, layers, None, self.budget, self.by_sensitivity, self.sensitivity)

    def spare(self, layers: Layers) -> float:
        """By how much a choice clears the goal in the search, which is negative if it misses it."""
        return -self.shortfall(self.calibration, layers)

    def shortfall(self, evaluator: Evaluator, layers: Layers) -> float:
        """Return how far a choice misses the goal, which is at most 0 where it is met."""
        assert self.goal is not None
        return float(self.goal.excess(evaluator.score(layers), evaluator).mean(0).max())
