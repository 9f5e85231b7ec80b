"""Picks the cheapest modes that meet the goal. On LiteRT the cost is time, with a price on size.

Noise from separate tensors roughly adds up, so each is measured alone, and an integer program
picks the cheapest modes under a limit on the sum. The sum is only an estimate: the real model
decides how low the limit must be.
"""

import json
from dataclasses import dataclass
from operator import ge

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.graph import Mode
from pipeline.plan.recipe import Layers
from pipeline.run.cache import Arrays
from pipeline.targets import Target
from stages.solve.fewest_cycles import fewest_cycles
from stages.solve.goal import DEFAULT_SQNR_DB, Goal, MinSqnr
from stages.solve.limit_search import LimitSearch
from stages.solve.linear import value_of
from stages.solve.noise_limits import NoiseLimits
from stages.solve.noise_terms import NoiseTerm, measure_noise
from stages.solve.program import Program
from stages.solve.search import Search
from stages.solve.solver import Solver


@dataclass
class Sensitivity(Solver):
    """Measures each rounding's noise, and picks the cheapest modes that meet the goal."""

    def default_goal(self) -> Goal:
        return MinSqnr("min_sqnr_db", DEFAULT_SQNR_DB)

    def solve(self, search: Search) -> Layers:
        # A run goes below its default mode only for a budget, or for the levels that it is given.
        first = search.recipe.scheme.default
        if self.levels or search.budget:
            first = search.smallest if self.levels else search.narrow
        any_mode = self.levels or self.max_bytes is not None
        modes = [m for m in search.levels.values() if any_mode or all(map(ge, m.bits, first.bits))]
        search.by_sensitivity = True
        search.begin()
        chosen: Layers = search.uniform(first)
        if search.costs.is_time and (first.weights.bits >= 8 or self.levels):
            chosen = fastest(search, modes, chosen)
        tried = [chosen]
        if not search.goal or search.over_budget(chosen) or not search.meets(chosen):
            chosen = fewest_cycles(search, self.search_modes(search, modes, tried), tried)
        write_front(search, tried, chosen, self.borrowed["model.path"])
        return chosen

    def search_modes(self, search: Search, modes: list[Mode], tried: list[Layers]) -> Layers:
        smallest = search.uniform(min(modes, key=lambda mode: mode.bits[::-1]))
        if search.over_budget(tried[0]):
            search.require_room(tried[0] if self.min_speedup and not self.max_bytes else smallest)
        terms = measure_noise(search, modes)
        search.sensitivity = search.record["sensitivity"] = shares(
            terms, search.recipe.scheme.target
        )
        # Where speed does not count, float is the last resort, or for a budget to spend if listed.
        for_speed = search.recipe.scheme.target.for_speed
        integers = [mode for mode in modes if mode.is_integer or for_speed] or modes
        for allowed in dict.fromkeys(map(tuple, (integers, modes))):
            if search.goal is None and self.levels and allowed != tuple(modes):
                continue
            limits = LimitSearch(search, NoiseLimits(search, allowed, terms), tried)
            chosen = limits.loosest_passing() if search.goal else limits.most_exact()
            if chosen is not None:
                return chosen
        return search.settle(*tried)


def fastest(search: Search, modes: list[Mode], plain: Layers) -> Layers:
    """The cheapest choice whatever its noise, or `plain` if that is nearly as cheap."""

    def solve() -> Arrays:
        program = Program(search, modes, [])
        best = program.solve(program.cost, [])
        assert best is not None
        least, usual = (value_of(program.cost, x) for x in (best, program.variables(plain)))
        worth = usual - least > max(TUNING.least_saving * usual, TUNING.least_microseconds)
        layers = program.layers(best) if worth else plain
        return {
            "layers": np.array([*layers], str),
            "modes": np.array([*map(modes.index, layers.values())]),
        }

    kept = search.memo(solve, "fastest", repr(modes), repr(search.costs))
    return {
        layer: modes[at] for layer, at in zip(kept["layers"].tolist(), kept["modes"], strict=True)
    }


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
    work = (
        [search.costs.figure]
        if search.costs.figure
        else ["wide_mac_share", "wide_activation_share"]
    )
    costs = *work, "weight_bytes"

    def beaten(own: dict[str, float]) -> bool:
        return any(
            other["mae"] < own["mae"] and all(other[key] <= own[key] for key in costs)
            for other, _ in points
        )

    recipe = search.recipe
    front: list[dict[str, object]] = []
    for figures, layers in sorted(points, key=lambda point: -point[0]["mae"]):
        if layers == chosen or not beaten(figures):
            name = f"solver/Front_{len(front) + 1}.mpq.json"
            search.run.write(name, recipe.scheme.layer_config(recipe.layers(layers), model_path))
            front.append({**figures, "chosen": layers == chosen, "quant_config": name})
    search.record["front"] = front
    search.run.write("pareto.json", json.dumps({"points": front}, indent=2) + "\n")
