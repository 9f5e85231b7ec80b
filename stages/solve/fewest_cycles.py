"""Lets the compiler's own count of cycles correct the choice that a sum over layers has made."""

from pipeline.config.tuning import TUNING
from pipeline.plan.cycles import Cycles
from pipeline.plan.recipe import Layers
from stages.solve.search import Search


def fewest_cycles(search: Search, chosen: Layers, tried: list[Layers]) -> Layers:
    """The cheapest choice that meets the goal, of those tried and a few that are added to them."""
    if not (isinstance(search.costs, Cycles) and search.goal):
        return chosen

    def better(layers: Layers, best: Layers) -> Layers:
        if search.cycles(layers) >= search.cycles(best):
            return best
        if layers not in tried:
            tried.append(layers)
        return layers if not search.over_budget(layers) and search.meets(layers) else best

    for layers in sorted(tried, key=search.cycles):
        chosen = better(layers, chosen)
    # Each layer with split weights is dear, and rare samples decide whether it is needed.
    operators = (op for op in search.recipe.model.operators if op.layout and op.layer in chosen)
    split = [op for op in operators if chosen[op.layer].split and search.wide != chosen[op.layer]]
    split.sort(key=lambda op: -search.costs.operator(op, chosen[op.layer]))
    for op in split[: TUNING.max_looks]:
        chosen = better(search.choice({**chosen, op.layer: search.wide}), chosen)
    if not all_wide_is_cheaper(search, search.cycles(chosen)):
        return chosen
    if (wide := search.uniform(search.wide)) not in tried:
        tried.append(wide)
    return wide


def all_wide_is_cheaper(search: Search, cycles: float) -> bool:
    """Whether 16 bits throughout meet the goal in fewer cycles, as they need no conversions.

    Like the widest choice of any search, they need not clear the goal by a margin.
    """
    wide = search.uniform(search.wide)
    if not search.goal or search.cycles(wide) >= cycles or search.over_budget(wide):
        return False
    if any(search.shortfall(x, wide) > 0 for x in (search.calibration, search.deployed)):
        return False
    search.settle(wide)  # It notes a missing margin.
    return True
