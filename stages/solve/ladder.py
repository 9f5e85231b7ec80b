"""The cheapest choice for each of a falling series of noise limits."""

from collections.abc import Sequence

import numpy as np

from pipeline.cache import Arrays
from pipeline.graph import Array
from stages.solve.costs import Costs
from stages.solve.goal import MinSqnr
from stages.solve.linear import Linear, combined, value_of
from stages.solve.program import Program
from stages.solve.search import Search
from stages.solve.sources import Source

# Eight rungs halve the noise that can be avoided. The top one avoids all that it can.
RUNGS_PER_HALVING, TOP = 8, 160
_BUDGET_TRIES = 6
_VARIATION = 0.6


class Ladder:
    """Its rungs do not depend on the goal's value, so a sweep finds them in the cache."""

    def __init__(
        self, search: Search, levels: Sequence[int], sources: Sequence[Source], costs: Costs
    ) -> None:
        self.search, self.program = search, Program(search, levels, sources, costs)
        self.every_part = isinstance(search.goal, MinSqnr)
        self.key = list(levels), self.every_part, vars(search.budget), repr(costs)
        self.lowest, self.highest = map(self.program.uniform, (0, -1))
        self.rows = self._noise_rows()
        self.rungs: dict[tuple[int, int], Array | None] = {}

    def _noise_rows(self) -> list[Linear]:
        """One for each part of the outputs, or one that follows their mean absolute error."""
        bench, noises = self.search.bench, self.program.noises
        score = bench.score(self.program.layers(self.lowest))
        predicted = np.array([value_of(noise, self.lowest) for noise in noises]) + 1e-30
        signal = score.signal.sum(0) + 1e-30
        if self.every_part:
            scales = score.noise.sum(0) / signal / predicted
            return [combined([term]) for term in zip(scales, noises, strict=True)]
        outputs = [part.output for part in bench.scorer.parts]
        slopes = score.absolute.mean(0) / np.bincount(outputs, signal * predicted)
        return [combined(zip(slopes[outputs] * signal, noises, strict=True))]

    def noise(self, variables: Array) -> float:
        return max(value_of(row, variables) for row in self.rows)

    def rung(self, height: int, variant: int = 0) -> Array | None:
        """None if it lies beyond the budget. Other variants are nearly as cheap, and differ."""

        def solve() -> Arrays:
            found = self._within_budget(height, variant)
            return {} if found is None else {"variables": found}

        if (height, variant) not in self.rungs:
            kept = self.search.run.memo(solve, "rung", height, variant, self.key, shared=True)
            self.rungs[height, variant] = kept.get("variables")
        return self.rungs[height, variant]

    def _within_budget(self, height: int, variant: int) -> Array | None:
        """The program only estimates sizes. Where the model comes out larger, ask for less."""
        search, program = self.search, self.program
        limits = search.budget.limits
        if height == 0 or (height == TOP and not limits):
            return self.lowest if height == 0 else self.highest
        rows = {key: program.budget_rows(key) for key in limits}
        room = dict(limits)
        if "max_bytes" in limits:
            least = search.spent(program.layers(self.lowest))["max_bytes"]
            room["max_bytes"] += value_of(rows["max_bytes"][0], self.lowest) - least
        for attempt in range(_BUDGET_TRIES):
            bounds = [(row, room[key]) for key in limits for row in rows[key]]
            found = self._solve(height, variant, bounds)
            if found is None:
                break
            spent = search.spent(program.layers(found))
            over = {key: spent[key] - limit for key, limit in limits.items() if spent[key] > limit}
            if not over:
                return found
            for key, excess in over.items():
                room[key] = max(value_of(row, found) for row in rows[key]) - excess * 1.5**attempt
        return self.lowest if height == TOP else None

    def _solve(self, height: int, variant: int, bounds: list[tuple[Linear, float]]) -> Array | None:
        program = self.program
        most = self.noise(self.lowest) + 1e-30
        if height == TOP:
            # Among choices that are as exact, the cheaper one.
            thrift = 1e-4 / (value_of(program.cost, self.highest) + 1)
            terms = [(1 / most, row) for row in self.rows]
            return program.solve(combined([*terms, (thrift, program.cost)]), bounds)
        share = 0.5 ** (height / RUNGS_PER_HALVING)
        floors = [value_of(row, self.highest) for row in self.rows]
        limits = [floor + share * (most - floor) for floor in floors]
        cost = program.cost
        if variant:
            random = np.random.default_rng([height, variant])
            cost = {i: x * random.lognormal(0, _VARIATION) for i, x in cost.items()}
        return program.solve(cost, [*zip(self.rows, limits, strict=True), *bounds])
