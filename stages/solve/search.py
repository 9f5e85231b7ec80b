"""What a solver works with: it proposes precisions, and the search builds and scores them."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np

from pipeline.engine.score import Metric, Score, Scorer
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.samples import Data, Samples
from pipeline.graph import Array, Model
from pipeline.graph.cost import cost_of
from pipeline.plan.fill import touches_float
from pipeline.plan.levels import at_level, level_of
from pipeline.plan.recipe import Layers, Recipe
from pipeline.run import Run
from pipeline.targets import FLOAT, Precision
from stages.solve.budget import Budget
from stages.solve.goal import Baselines, Goal
from stages.solve.hooks import Hook


class Bench(Baselines):
    """Scores choices on one set of samples, each choice once."""

    def __init__(
        self, search: "Search", name: str, samples: Samples, session: Callable[[Model], Session]
    ) -> None:
        self.search, self.name, self.session = search, name, session
        self.scorer = Scorer(search.source, samples, search.metric)
        self.scores: dict[object, Score] = {}

    def score(self, layers: Layers) -> Score:
        search, key = self.search, repr(sorted(layers.items()))
        if key not in self.scores:

            def measure() -> Any:
                return self.scorer.score(self.session(search.build(layers))).arrays()

            # The cache cannot see into a user's metric.
            found = (
                measure()
                if search.metric
                else search.run.memo(measure, self.name, key, shared=True)
            )
            self.scores[key] = Score(**found)
        return self.scores[key]

    @property
    def narrow(self) -> Score:
        return self.score(self.search.uniform(self.search.narrow))

    @property
    def wide(self) -> Score:
        return self.score(self.search.uniform(self.search.wide))

    @property
    def widest(self) -> Score:
        return self.score(self.search.uniform(self.search.levels[max(self.search.levels)]))


class Search:
    def __init__(
        self,
        run: Run,
        source: Model,
        recipe: Recipe,
        data: Data,
        *,
        levels: Sequence[int],
        goal: Goal | None,
        budget: Budget,
        metric: Metric | None,
        hooks: Sequence[Hook],
    ) -> None:
        self.run, self.source, self.recipe, self.data = run, source, recipe, data
        self.goal, self.budget, self.metric, self.hooks = goal, budget, metric, hooks
        scheme = recipe.scheme
        self.levels = {level: at_level(level, scheme.default, scheme.target) for level in levels}
        """The precisions to choose from, narrowest first."""
        start = min(level_of(scheme.default), 8)
        self.narrow = self.levels[next((n for n in levels if n >= start), levels[-1])]
        self.wide = self.levels.get(16) or self.levels[levels[-1]]
        self._build = lru_cache(2)(lambda items: recipe.build(dict(items)))
        self.allowed = cache(self._allowed)
        self.record: dict[str, Any] = run.record.setdefault("solver", {})

    @cached_property
    def free(self) -> list[str]:
        """The layers that a solver may set, in running order."""
        recipe = self.recipe
        layers = (op.layer for op in recipe.model.operators if touches_float(op))
        taken = recipe.layers({})
        return [name for name in dict.fromkeys(layers) if name not in taken]

    def _allowed(self, precision: Precision) -> set[str]:
        """The free layers that may have a precision, which must not make one float unasked."""
        recipe, layers = self.recipe, set(self.free)
        if recipe.scheme.allow_float and 32 in self.levels:
            return layers
        return layers - {
            op.layer
            for op in recipe.model.operators
            if touches_float(op) and recipe.nearest(op, precision) is FLOAT
        }

    def choice(self, wanted: Layers) -> dict[str, Precision]:
        """Of the wanted precisions, those that are allowed and not the default."""
        default = self.recipe.scheme.default
        return {name: p for name, p in wanted.items() if p != default and name in self.allowed(p)}

    def uniform(self, precision: Precision) -> dict[str, Precision]:
        return self.choice(dict.fromkeys(self.free, precision))

    def build(self, layers: Layers) -> Model:
        return self._build(tuple(layers.items()))

    @cached_property
    def bench(self) -> Bench:
        """The simulation on the calibration samples, which steers the search."""
        samples = self.data.calibration or self.data.validation
        if samples is None:
            raise UserError("A search needs samples. Set data.path, or use solver=none.")
        return Bench(self, "search", samples, Session.simulating)

    @cached_property
    def rehearsal(self) -> Bench:
        """The simulation on the held-back samples."""
        held = self.data.validation
        return self.bench if held is None else Bench(self, "held back", held, Session.simulating)

    @cached_property
    def proof(self) -> Bench:
        """The same samples, on the real kernels where LiteRT has them."""
        if not self.recipe.scheme.target.native:
            return self.rehearsal
        return Bench(self, "kernels", self.rehearsal.scorer.samples, Session.of)

    def over_budget(self, layers: Layers) -> list[str]:
        return self.budget.broken(self.build(layers)) if self.budget else []

    def begin(self) -> None:
        """Measure both ends of the search, and tell the hooks."""
        self.record |= {"narrow_mae": self.bench.narrow.mae, "wide_mae": self.bench.wide.mae}
        for hook in self.hooks:
            hook.begin_solver(self.bench.narrow.mae, self.bench.wide.mae)

    def step(self, layers: Layers) -> Score:
        """Score a choice as one iteration."""
        for hook in self.hooks:
            hook.begin_iteration()
        for hook in self.hooks:
            hook.quantized(lambda: self.build(layers))
        score = self.bench.score(layers)
        for hook in self.hooks:
            hook.end_iteration(self.recipe.layers(layers), score.mae)
        self.record.setdefault("steps", []).append(self.figures(layers))
        return score

    def figures(self, layers: Layers) -> dict[str, float]:
        """A choice's error in the search, and its cost."""

        def measure() -> Any:
            return vars(cost_of(self.build(layers)))

        cost = self.run.memo(measure, "cost", repr(sorted(layers.items())), shared=True)
        score = self.bench.score(layers)
        found = {key: np.asarray(value).item() for key, value in cost.items()}
        return {"mae": score.mae, "worst_output_sqnr_db": score.worst_sqnr_db, **found}

    def meets(self, layers: Layers, *, margin: bool = True, rehearsal: bool = False) -> bool:
        """Whether a choice reaches the goal in the search, and then on the held-back samples."""
        assert self.goal is not None
        held = self.rehearsal if rehearsal else self.proof
        if not self.goal.met(self.bench.score(layers), self.bench):
            return False
        spare: Array | float = 0
        if margin and self.data.validation is not None:
            spare = self.goal.margin(self.rehearsal.score(layers), self.rehearsal)
        return self.goal.met(held.score(layers), held, spare)

    def settle(self, *tried: Layers) -> Layers:
        """For a search that found nothing: a choice that lacks only the margin, or the failure."""
        assert self.goal is not None
        fitting = [layers for layers in tried if not self.over_budget(layers)] or tried
        best = min(fitting, key=partial(self.shortfall, self.bench))
        if self.meets(best, margin=False):
            self.run.note(
                f"{self.goal} is met, but by less than the margin for "
                f"{len(self.proof.scorer.samples)} held-back samples."
            )
            return best
        missed = self.proof if self.goal.met(self.bench.score(best), self.bench) else self.bench
        raise UserError(
            f"{self.goal} cannot be met{' within the budget' if self.budget else ''}. The best "
            f"that can be reached is {self.goal.figure(missed.score(best), missed)}. Relax the "
            "goal, allow more solver.levels, remove layer settings, or add calibration samples."
        )

    def shortfall(self, bench: Bench, layers: Layers) -> float:
        assert self.goal is not None
        return float(self.goal.excess(bench.score(layers), bench).mean(0).max())
