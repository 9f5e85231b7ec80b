"""Widens what buys the most accuracy for its cost.

Noise from separate tensors roughly adds up, so each is measured alone, and an integer program
picks the cheapest modes under a limit on the sum. The sum is only an estimate: the real model
decides how low the limit must be.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pipeline.formats.one.layer_config import layer_config
from pipeline.graph import Mode
from pipeline.plan.recipe import Layers
from pipeline.targets import Target
from stages.solve.costs import Costs, MeasuredCosts
from stages.solve.goal import DEFAULT_SQNR_DB, Goal, MinSqnr
from stages.solve.limit_search import LimitSearch
from stages.solve.noise_limits import NoiseLimits
from stages.solve.noise_terms import NoiseTerm, measure_noise
from stages.solve.search import Search
from stages.solve.solver import Solver


@dataclass
class Sensitivity(Solver):
    """Measures each rounding's noise, and picks the cheapest modes that meet the goal."""

    @cached_property
    def costs(self) -> Costs:
        path = self.cost_table
        return MeasuredCosts.read(Path(path).expanduser()) if path else Costs()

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
    """Return each layer's shares of the 8-bit noise, from its activations and its constants."""
    terms = [term for term in terms if str(target.levels[8]) in term.modes]
    total = sum(float(term.noise.sum()) for term in terms) or 1.0
    by_layer: dict[str, dict[str, float]] = {}
    for term in terms:
        entry = by_layer.setdefault(term.layers[0], {"activation": 0.0, "weights": 0.0})
        entry["weights" if term.is_weights else "activation"] += float(term.noise.sum()) / total
    return by_layer


def write_front(search: Search, tried: list[Layers], chosen: Layers, model_path: str) -> None:
    """Write the result, and the scored choices that no other beats in both error and cost."""
    points = [(search.figures(layers), layers) for layers in tried]
    costs = ("wide_mac_share", "wide_activation_share", "weight_bytes")

    def beaten(own: dict[str, float]) -> bool:
        return any(
            other["mae"] < own["mae"] and all(other[key] <= own[key] for key in costs)
            for other, _ in points
        )

    recipe, default = search.recipe, search.recipe.scheme.default
    front: list[dict[str, object]] = []
    for figures, layers in sorted(points, key=lambda point: -point[0]["mae"]):
        if layers == chosen or not beaten(figures):
            name = f"solver/Front_{len(front) + 1}.mpq.json"
            search.run.write(name, layer_config(default, recipe.layers(layers), model_path))
            front.append({**figures, "chosen": layers == chosen, "quant_config": name})
    search.record["front"] = front
    search.run.write("pareto.json", json.dumps({"points": front}, indent=2) + "\n")
