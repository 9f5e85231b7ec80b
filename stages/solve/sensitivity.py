"""Widens what buys the most accuracy for its cost.

Noise from separate tensors roughly adds up, so each is measured alone, and an integer program
picks the cheapest precisions under a limit on the sum. The sum is only an estimate: the real model
decides how low the limit must be.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.errors import UserError
from pipeline.plan.layers import layer_config
from pipeline.plan.levels import level_of
from pipeline.plan.recipe import Layers
from pipeline.targets import Target
from stages.solve.costs import Costs, MeasuredCosts
from stages.solve.goal import DEFAULT_SQNR_DB, Goal, MinSqnr
from stages.solve.ladder import TOP, Ladder
from stages.solve.search import Search
from stages.solve.solver import Solver
from stages.solve.sources import Source, measure_sources

# The rungs that every search measures: they span the front, and bracket the goal.
_LANDMARKS = (6, 14, 26, 44, 72)


@dataclass
class Sensitivity(Solver):
    @cached_property
    def costs(self) -> Costs:
        return MeasuredCosts.read(Path(self.cost_table).expanduser()) if self.cost_table else Costs()

    def check(self, target: Target) -> None:
        super().check(target)
        _ = self.costs

    def default_goal(self) -> Goal:
        return MinSqnr("min_sqnr_db", DEFAULT_SQNR_DB)

    def solve(self, search: Search) -> Layers:
        if self.cost_table:
            search.run.reads("solver.cost_table", Path(self.cost_table).expanduser())
        levels = list(search.levels)
        if self.levels is None and self.max_bytes is None:
            levels = [level for level in levels if level >= level_of(search.narrow)]
        search.begin()
        start = search.uniform(search.levels[levels[0]] if self.levels else search.narrow)
        tried = [start]
        if search.goal and not search.over_budget(start) and search.meets(start):
            chosen: Layers = start
        else:
            chosen = self.search_levels(search, levels, tried)
        write_front(search, tried, chosen)
        return chosen

    def search_levels(self, search: Search, levels: list[int], tried: list[Layers]) -> Layers:
        least = search.uniform(search.levels[levels[0]])
        if broken := search.over_budget(least):
            raise UserError(
                f"The budget cannot be met. The least that can be reached is {' and '.join(broken)}."
            )
        sources = measure_sources(search, levels)
        search.record["sensitivity"] = shares(sources)
        # Float is the last resort, unless the user listed it for a budget to spend.
        integers = [level for level in levels if level < 32] or levels
        for allowed in dict.fromkeys(map(tuple, (integers, levels))):
            if search.goal is None and self.levels and allowed != tuple(levels):
                continue
            ladder = Ladder(search, allowed, sources, self.costs)
            best = ladder.rung(TOP)
            assert best is not None
            found = _Climb(search, ladder, tried).lowest_passing()
            if search.goal is None or found is not None:
                return best if found is None else found
        return search.settle(best)


@dataclass
class _Climb:
    search: Search
    ladder: Ladder
    tried: list[Layers]

    def measured(self, height: int) -> Layers | None:
        layers = self.ladder.rung(height)
        if layers is not None and layers not in self.tried:
            self.tried.append(layers)
            self.search.step(layers)
        return layers

    def passes(self, height: int, *, rehearsal: bool = True) -> bool:
        """A rung beyond the budget stands for the top one."""
        layers = self.measured(height)
        layers = self.measured(TOP) if layers is None else layers
        return layers is not None and self.search.meets(layers, rehearsal=rehearsal)

    def lowest_passing(self) -> Layers | None:
        for height in (*_LANDMARKS, TOP):
            self.measured(height)
        heights = (0, *_LANDMARKS, TOP)
        high = next(filter(self.passes, heights), None) if self.search.goal else None
        if high is None:
            return None
        low = max((height for height in heights if height < high), default=high)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.passes(middle) else (middle, high)
        # LiteRT's 16-bit kernels are slow, so only the candidates from here on run on them.
        stride = 2
        while not self.passes(high, rehearsal=False):
            if high == TOP:
                return None
            high, stride = min(high + stride, TOP), 2 * stride
        found = self.ladder.rung(high)
        return self.ladder.rung(TOP) if found is None else found


def shares(sources: list[Source]) -> dict[str, dict[str, float]]:
    """By layer, its activations' and its constants' shares of the noise at 8 bits."""
    sources = [source for source in sources if source.until > 8]
    total = sum(float(source.noise.sum()) for source in sources) or 1.0
    found: dict[str, dict[str, float]] = {}
    for source in sources:
        entry = found.setdefault(source.owner, {"activation": 0.0, "weights": 0.0})
        entry["weights" if source.is_weights else "activation"] += float(source.noise.sum()) / total
    return found


def write_front(search: Search, tried: list[Layers], chosen: Layers) -> None:
    """Of the measured choices, those that no other beats in both error and cost, and the result."""
    points = [(search.figures(layers), layers) for layers in tried]
    costs = ("wide_mac_share", "wide_activation_share", "weight_bytes")

    def beaten(own: dict[str, float]) -> bool:
        return any(
            other["mae"] < own["mae"] and all(other[key] <= own[key] for key in costs)
            for other, _ in points
        )

    front, recipe = [], search.recipe
    for figures, layers in sorted(points, key=lambda point: -point[0]["mae"]):
        if layers == chosen or not beaten(figures):
            name = f"solver/Front_{len(front) + 1}.mpq.json"
            source = search.run.record["source"]["path"]
            search.run.write(name, layer_config(recipe.scheme.default, recipe.layers(layers), source))
            front.append({**figures, "chosen": layers == chosen, "quant_config": name})
    search.record["front"] = front
    search.run.write("pareto.json", json.dumps({"points": front}, indent=2) + "\n")
