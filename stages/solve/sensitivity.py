"""Widens what buys the most accuracy for its cost.

Noise from separate tensors roughly adds up, so each is measured alone, and an integer program
picks the cheapest precisions under a limit on the sum. The sum is only an estimate: the real model
decides how low the limit must be.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.graph import Mode
from pipeline.plan.recipe import Layers
from pipeline.targets import Target
from stages.solve.costs import Costs, MeasuredCosts
from stages.solve.front import write_front
from stages.solve.goal import DEFAULT_SQNR_DB, Goal, MinSqnr
from stages.solve.limit_search import LimitSearch
from stages.solve.noise_limits import NoiseLimits
from stages.solve.noise_terms import NoiseTerm, measure_noise
from stages.solve.search import Search
from stages.solve.solver import Solver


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
        # A run goes below its default mode only for a budget, or for the levels that it is given.
        first = search.recipe.scheme.default
        if self.levels or search.budget:
            first = search.smallest if self.levels else search.narrow
        modes = [
            mode
            for mode in search.levels.values()
            if mode.level == first.level or mode.bits > first.bits or self.max_bytes is not None
        ]
        search.by_sensitivity = True
        search.begin()
        chosen: Layers = search.uniform(first)
        tried = [chosen]
        if not search.goal or search.over_budget(chosen) or not search.meets(chosen):
            chosen = self.search_modes(search, modes, tried)
        write_front(search, tried, chosen, self.borrowed["model.path"])
        return chosen

    def search_modes(self, search: Search, modes: list[Mode], tried: list[Layers]) -> Layers:
        search.require_room(search.uniform(min(modes, key=lambda mode: mode.bits[::-1])))
        terms = measure_noise(search, modes)
        search.sensitivity = search.record["sensitivity"] = shares(
            terms, search.recipe.scheme.target
        )
        # Float is the last resort, unless the user listed it for a budget to spend.
        integers = [mode for mode in modes if mode.is_integer] or modes
        for allowed in dict.fromkeys(map(tuple, (integers, modes))):
            if search.goal is None and self.levels and allowed != tuple(modes):
                continue
            limits = LimitSearch(search, NoiseLimits(search, allowed, terms, self.costs), tried)
            limits.survey()
            chosen = limits.loosest_passing() if search.goal else limits.most_exact()
            if chosen is not None:
                return chosen
        return search.settle(*tried)


def shares(terms: list[NoiseTerm], target: Target) -> dict[str, dict[str, float]]:
    """By layer, its activations' and its constants' shares of the noise at 8 bits."""
    terms = [term for term in terms if str(target.levels[8]) in term.modes]
    total = sum(float(term.noise.sum()) for term in terms) or 1.0
    by_layer: dict[str, dict[str, float]] = {}
    for term in terms:
        entry = by_layer.setdefault(term.layers[0], {"activation": 0.0, "weights": 0.0})
        entry["weights" if term.is_weights else "activation"] += float(term.noise.sum()) / total
    return by_layer
