"""What a search says when its goal is out of reach."""

import math
from typing import TYPE_CHECKING

import numpy as np

from pipeline.config import DumpConfig
from pipeline.errors import UserError
from pipeline.plan.levels import available
from pipeline.plan.recipe import Layers
from pipeline.plan.solution import Solution
from stages.dump.blame import collapses, explained
from stages.dump.written import Written

if TYPE_CHECKING:
    from stages.solve.search import Bench, Search


def out_of_reach(search: "Search", best: Layers, bench: "Bench") -> UserError:
    """`bench` is where the best choice falls furthest short."""
    goal, score = search.goal, bench.score(best)
    assert goal is not None
    held = bench is not search.bench and search.data.validation is not None
    lines = [
        f"{goal} cannot be met{' within the budget' if search.budget else ''}. The best that can "
        f"be reached is {goal.figure(score, bench)}, over the "
        f"{'held-back' if held else 'calibration'} samples."
    ]
    if blamed := _blamed(search, best, bench):
        lines += ["The tensors to blame:", *(f"  {line}" for line in blamed)]
    steps = _remedies(search)
    if goal.met(search.bench.score(best), search.bench) and held:
        steps.insert(0, "more samples in data.path, like the held-back ones: its own meet the goal")
    accepting = f"solver.{goal.key}={goal.reached(score, bench):g}"
    floor = search.run.record.get("config", {}).get("dump", {}).get("min_sqnr_db")
    if floor is not None and score.worst_sqnr_db < floor:
        accepting += f" dump.min_sqnr_db={math.floor(score.worst_sqnr_db)}"
    steps.append(f"{accepting}, to accept the best")
    return UserError("\n".join([*lines, "Try next:", *(f"  {step}" for step in steps)]))


def _blamed(search: "Search", best: Layers, bench: "Bench") -> list[str]:
    recipe, score = search.recipe, bench.score(best)
    candidate = Written(
        search.run,
        DumpConfig(),
        recipe.scheme.target,
        search.source,
        search.data,
        Solution(recipe, best),
        search.build(best),
        search.key(best),
    )
    worst = bench.scorer.parts[int(np.argmin(score.part_sqnr_db))]
    return explained(candidate, collapses(candidate, worst, score.worst_sqnr_db))


def _remedies(search: "Search") -> list[str]:
    """The settings that held the search back."""
    scheme, config = search.recipe.scheme, search.run.record.get("config", {})
    steps = [f"a larger solver.{key}" for key in search.budget.limits]
    if any(precision.dtype.bits < 32 for precision in scheme.pins.values()):
        steps.append("fewer layers in quantize.layer_params or quantize.quant_config")
    if max(scheme.levels) < max(available(scheme.target)):
        steps.append("solver.levels=null, to allow wider layers")
    if scheme.target.native and not scheme.allow_float:
        steps.append("quantize.allow_float=true, to allow float layers")
    for key, types in (("input", scheme.input_types), ("output", scheme.output_types)):
        if any(dtype.bits == 8 for dtype in types):
            steps.append(f"quantize.{key}_type=float32, as no layer can undo an 8-bit {key}")
    if not scheme.guarded:
        steps.append("quantize.guards=true, so that masks and far-off constants set no scale")
    if search.record["name"] != "Sensitivity":
        steps.append("solver=sensitivity, which widens the layers that lose most")
    if not config.get("refine", {}).get("enabled"):
        steps.append("refine=full, which evens out channels and improves rounding")
    return steps
