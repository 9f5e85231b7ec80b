"""The cheapest choice under each of a falling series of limits on the noise."""

from collections.abc import Sequence

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.graph import Array, Mode
from pipeline.run.cache import Arrays
from pipeline.util.workers import each
from stages.solve.goal import MinSqnr
from stages.solve.linear import Linear, combined, value_of
from stages.solve.noise_terms import NoiseTerm
from stages.solve.program import Program
from stages.solve.search import Search


class NoiseLimits:
    """Solves the program step by step. No step depends on the goal, so a sweep shares them."""

    def __init__(self, search: Search, modes: Sequence[Mode], terms: Sequence[NoiseTerm]) -> None:
        self.search, self.program = search, Program(search, modes, terms)
        self.every_part = isinstance(search.goal, MinSqnr)
        self.key = repr(modes), self.every_part, vars(search.budget), repr(search.costs)
        self.coarsest, self.finest = map(self.program.extreme, (min, max))
        self.rows = self._noise_rows()
        self.budget_rows = {key: self.program.budget_rows(key) for key in search.budget.limits}

    def _noise_rows(self) -> list[Linear]:
        """Express the noise of each part of the outputs, or for other goals their MAE."""
        evaluator, noises = self.search.calibration, self.program.noises
        score = evaluator.score(self.program.layers(self.coarsest))
        predicted = np.array([value_of(noise, self.coarsest) for noise in noises]) + 1e-30
        signal = score.signal.sum(0) + 1e-30
        if self.every_part:
            scales = score.noise.sum(0) / signal / predicted
            return [combined([term]) for term in zip(scales, noises, strict=True)]
        outputs = [part.output for part in evaluator.scorer.parts]
        slopes = score.absolute.mean(0) / np.bincount(outputs, signal * predicted)
        return [combined(zip(slopes[outputs] * signal, noises, strict=True))]

    def noise(self, variables: Array) -> float:
        return max(value_of(row, variables) for row in self.rows)

    def limits(self, step: int) -> list[float]:
        """The most noise that a step allows in each row."""
        share, most = 0.5 ** (step / TUNING.steps_per_halving), self.noise(self.coarsest) + 1e-30
        least = (value_of(row, self.finest) for row in self.rows)
        return [low + share * (most - low) for low in least]

    def is_hopeless(self, step: int) -> bool:
        """Whether a step is predicted to miss an SQNR by more than predictions are off."""
        goal = self.search.goal
        if not isinstance(goal, MinSqnr) or step == TUNING.last_step:
            return False
        return min(self.limits(step)) > 10 ** ((TUNING.hopeless_db - goal.value) / 10)

    def prepare(self, wanted: Sequence[tuple[int, int]]) -> None:
        """Solve steps and their variants side by side, unless a budget needs their models built."""
        if not self.search.budget:
            list(each(lambda pair: self.cheapest(*pair), wanted))

    def cheapest(self, step: int, variant: int = 0) -> Array | None:
        """Solve a step, or return None beyond the budget. A variant above 0 perturbs the costs."""

        def solve() -> Arrays:
            variables = self._within_budget(step, variant)
            return {} if variables is None else {"variables": variables}

        return self.search.memo(solve, "limit", step, variant, self.key).get("variables")

    def _within_budget(self, step: int, variant: int) -> Array | None:
        """The program only estimates sizes. Where the model comes out larger, ask for less."""
        search, program = self.search, self.program
        limits = search.budget.limits
        if step == 0 and not search.recipe.scheme.target.for_speed:
            return self.coarsest  # Fewer bits are then never dearer.
        if step == TUNING.last_step and not limits:
            return self.finest
        rows, room = self.budget_rows, dict(limits)
        if "max_bytes" in limits:
            least = search.spent(program.layers(self.coarsest))["max_bytes"]
            room["max_bytes"] += value_of(rows["max_bytes"][0], self.coarsest) - least
        for attempt in range(TUNING.budget_tries):
            bounds = [(row, room[key]) for key in limits for row in rows[key]]
            variables = self._solve(step, variant, bounds)
            if variables is None:
                break
            spent = search.spent(program.layers(variables))
            over = {key: spent[key] - limit for key, limit in limits.items() if spent[key] > limit}
            if not over:
                return variables
            for key, excess in over.items():
                cut = excess * TUNING.budget_backoff**attempt
                room[key] = max(value_of(row, variables) for row in rows[key]) - cut
        return self.coarsest if step == TUNING.last_step else None

    def _solve(self, step: int, variant: int, bounds: list[tuple[Linear, float]]) -> Array | None:
        program = self.program
        most = self.noise(self.coarsest) + 1e-30
        if step == TUNING.last_step:
            # Among choices that are as exact, the cheaper one.
            thrift = 1e-4 / (value_of(program.cost, self.finest) + 1)
            terms = [(1 / most, row) for row in self.rows]
            return program.solve(combined([*terms, (thrift, program.cost)]), bounds)
        cost = program.cost
        if variant:
            random = np.random.default_rng([step, variant])
            cost = {i: x * random.lognormal(0, TUNING.cost_variation) for i, x in cost.items()}
        return program.solve(cost, [*zip(self.rows, self.limits(step), strict=True), *bounds])
