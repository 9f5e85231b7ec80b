"""What a solver works with: it proposes precisions, and the search builds and scores them."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from pipeline.engine.score import Metric, Score, Scorer
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.samples import Data, Samples
from pipeline.graph import Model
from pipeline.graph.cost import cost_of
from pipeline.plan.fill import touches_float
from pipeline.plan.levels import at_level, level_of
from pipeline.plan.recipe import Layers, Recipe
from pipeline.run import Run
from pipeline.targets import FLOAT, Precision
from stages.solve.budget import Budget
from stages.solve.failure import out_of_reach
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
        search, key = self.search, self.search.key(layers)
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
        levels = [level for level in levels if level < 32 or scheme.allow_float]
        if not levels:
            raise UserError("solver.levels allows only float, and quantize.allow_float is false.")
        self.levels = {level: at_level(level, scheme.default, scheme.target) for level in levels}
        """The precisions to choose from, narrowest first."""
        start = min(level_of(scheme.default), 8)
        self.narrow = self.levels[next((n for n in levels if n >= start), levels[-1])]
        self.wide = self.levels.get(16) or self.levels[levels[-1]]
        self._build = lru_cache(2)(lambda items: recipe.build(dict(items)))
        self._measured: dict[object, dict[str, float]] = {}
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
        if 32 in self.levels:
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

    @staticmethod
    def key(layers: Layers) -> str:
        return repr(sorted(layers.items()))

    def build(self, layers: Layers) -> Model:
        return self._build(tuple(layers.items()))

    @cached_property
    def bench(self) -> Bench:
        """The simulation on the calibration samples, which steers the search."""
        samples = self.data.calibration or self.data.validation
        if samples is None:
            raise UserError(
                "A solver needs samples to measure the error. Set data.path, or use solver=none "
                "to quantize from the model's recorded ranges alone."
            )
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

    def _measure(self, layers: Layers, of: Callable[[Model], Any], *name: str) -> dict[str, float]:
        """Some figures of a choice's model, which is built only if no cache has them."""
        key = *name, self.key(layers)
        if key not in self._measured:
            found = self.run.memo(lambda: of(self.build(layers)), *key, shared=True)
            self._measured[key] = {label: np.asarray(x).item() for label, x in found.items()}
        return self._measured[key]

    def spent(self, layers: Layers) -> dict[str, float]:
        budget = self.budget
        return self._measure(layers, budget.spent, "spent", *budget.limits) if budget else {}

    def over_budget(self, layers: Layers) -> list[str]:
        return self.budget.broken(self.spent(layers))

    def require_room(self, narrowest: Layers) -> None:
        if broken := self.over_budget(narrowest):
            raise UserError(
                f"The budget cannot be met. The narrowest model takes {' and '.join(broken)}. "
                "Raise the budget to that."
            )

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
        cost = self._measure(layers, lambda model: vars(cost_of(model)), "cost")
        score = self.bench.score(layers)
        return {"mae": score.mae, "worst_output_sqnr_db": score.worst_sqnr_db, **cost}

    def meets(self, layers: Layers, *, rehearsal: bool = False) -> bool:
        """Whether a choice reaches the goal in the search, and then on the held-back samples.

        The kernels are slow, so they come last. A `rehearsal` leaves them out.
        """
        benches = [self.bench, self.rehearsal, *([] if rehearsal else [self.proof])]
        return all(self._clears_margin(bench, layers) for bench in benches)

    def _clears_margin(self, bench: Bench, layers: Layers) -> bool:
        assert self.goal is not None
        goal, score, steers = self.goal, bench.score(layers), bench is self.bench
        exempt = self.data.validation is None or (steers and not goal.heavy_tailed)
        if exempt or not goal.met(score, bench):
            return goal.met(score, bench)
        simulated = bench if steers else self.rehearsal
        margin = goal.margin(simulated.score(layers), simulated, self.bench.score(layers))
        return goal.met(score, bench, margin) or goal.met(
            score, bench, np.minimum(margin, goal.largest_margin(simulated))
        )

    def settle(self, *tried: Layers) -> Layers:
        """For a search that found nothing: a choice that lacks only the margin, or the failure."""

        def distance(layers: Layers) -> tuple[float, float]:
            short = self.shortfall(self.bench, layers)
            return (short, 0) if short > 0 else (0, self.shortfall(self.rehearsal, layers))

        best = min([x for x in tried if not self.over_budget(x)] or tried, key=distance)
        worst = max(self.bench, self.proof, key=lambda bench: self.shortfall(bench, best))
        if self.shortfall(worst, best) > 0:
            raise out_of_reach(self, best, worst)
        if not self.meets(best):
            self.run.note(
                f"{self.goal} is met, but by less than the margin for "
                f"{len(self.proof.scorer.samples)} held-back samples."
            )
        return best

    def shortfall(self, bench: Bench, layers: Layers) -> float:
        """At most 0 where the goal is met."""
        assert self.goal is not None
        return float(self.goal.excess(bench.score(layers), bench).mean(0).max())
