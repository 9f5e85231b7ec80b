"""Widens what buys the most accuracy for its cost.

Noise from separate tensors roughly adds up, so each is measured alone, and an integer program
picks the cheapest precisions under a limit on the sum. The sum is only an estimate: the real model
decides how low the limit must be.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.plan.levels import level_of
from pipeline.plan.recipe import Layers
from pipeline.targets import Target
from stages.solve.climb import Climb
from stages.solve.costs import Costs, MeasuredCosts
from stages.solve.front import write_front
from stages.solve.goal import DEFAULT_SQNR_DB, Goal, MinSqnr
from stages.solve.ladder import Ladder
from stages.solve.search import Search
from stages.solve.solver import Solver
from stages.solve.sources import Source, measure_sources


@dataclass
class Sensitivity(Solver):
    @cached_property
    def costs(self) -> Costs:
        return (
            MeasuredCosts.read(Path(self.cost_table).expanduser()) if self.cost_table else Costs()
        )

    def check(self, target: Target) -> None:
        super().check(target)
        _ = self.costs

    def default_goal(self) -> Goal:
        return MinSqnr("min_sqnr_db", DEFAULT_SQNR_DB)

    def solve(self, search: Search) -> Layers:
        if self.cost_table:
            search.run.reads("solver.cost_table", Path(self.cost_table).expanduser())
        # A run goes below its default precision only for a budget, or for the levels it is given.
        home = search.recipe.scheme.default
        if self.levels:
            home = search.levels[min(search.levels)]
        elif search.budget:
            home = search.narrow
        levels = [n for n in search.levels if n >= level_of(home) or self.max_bytes is not None]
        search.begin()
        start = search.uniform(home)
        tried: list[Layers] = [start]
        if search.goal and not search.over_budget(start) and search.meets(start):
            chosen: Layers = start
        else:
            chosen = self.search_levels(search, levels, tried)
        write_front(search, tried, chosen)
        return chosen

    def search_levels(self, search: Search, levels: list[int], tried: list[Layers]) -> Layers:
        search.require_room(search.uniform(search.levels[levels[0]]))
        sources = measure_sources(search, levels)
        search.record["sensitivity"] = shares(sources)
        # Float is the last resort, unless the user listed it for a budget to spend.
        integers = [level for level in levels if level < 32] or levels
        for allowed in dict.fromkeys(map(tuple, (integers, levels))):
            if search.goal is None and self.levels and allowed != tuple(levels):
                continue
            climb = Climb(search, Ladder(search, allowed, sources, self.costs), tried)
            climb.survey()
            found = climb.lowest_passing() if search.goal else climb.most_exact()
            if found is not None:
                return found
        return search.settle(*tried)


def shares(sources: list[Source]) -> dict[str, dict[str, float]]:
    """By layer, its activations' and its constants' shares of the noise at 8 bits."""
    sources = [source for source in sources if source.until > 8]
    total = sum(float(source.noise.sum()) for source in sources) or 1.0
    found: dict[str, dict[str, float]] = {}
    for source in sources:
        entry = found.setdefault(source.owner, {"activation": 0.0, "weights": 0.0})
        entry["weights" if source.is_weights else "activation"] += float(source.noise.sum()) / total
    return found
