"""Fails a run whose result is under the floor, `dump.min_sqnr_db`."""

import math
import shlex

import numpy as np

from pipeline.compose.loader import quoted
from pipeline.engine.score import Score
from pipeline.errors import UserError
from pipeline.formats.task import Part
from pipeline.plan.recipe import Layers, Recipe
from pipeline.report.advice import remedies, try_next
from pipeline.report.diagnosis import Collapse, collapses, explained
from pipeline.stage import literal
from stages.dump.written import Written

# Beyond this many characters, a setting is described and not spelled out.
LONGEST_NAMES = 200


def check_floor(written: Written, parts: list[Part], score: Score) -> None:
    """Raise a `UserError` with a diagnosis if an output is below `dump.min_sqnr_db`."""
    floor, reached, solution = written.config.min_sqnr_db, score.worst_sqnr_db, written.solution
    if floor is None or reached >= floor:
        return
    worst = parts[int(np.argmin(score.part_sqnr_db))]
    blamed = collapses(written.comparison, solution.recipe, worst, reached)
    steps = remedies(solution)
    if solution.by_sensitivity:
        steps.append(f"solver.min_sqnr_db={floor + 10:g}, as the only goal and without a budget")
    if blamed and solution.recipe and solution.recipe.ranges.observed:
        steps.append(_pin(solution.recipe, solution.layers, blamed))
    steps.append(f"dump.min_sqnr_db={math.floor(reached)} (or null), to accept the result as it is")
    verdict = (
        f"The output {worst.name!r} reaches {reached:.1f} dB, under "
        f"dump.min_sqnr_db={floor:g}, so no model was written."
    )
    raise UserError("\n".join([verdict, *explained(written.comparison, blamed), *try_next(*steps)]))


def _pin(recipe: Recipe, layers: Layers, blamed: list[Collapse]) -> str:
    """Spell the setting that widens the blamed layers, and those that make their inputs."""
    graph = recipe.model.main
    ops = [blamed[0].op, *(graph.producer[t] for t in blamed[0].op.operands if t in graph.producer)]
    ops += [collapse.op for collapse in blamed[1:]]
    current = recipe.layers(layers).get(blamed[0].op.layer, recipe.scheme.default)
    wider = "weights8" if (target := recipe.scheme.target).for_speed else 16
    widens = current.activations.bits == 8 and wider in target.levels
    dtype = ("int16" if wider == 16 else wider) if widens else "float32"
    names = ",".join(dict.fromkeys(quoted(literal(op.layer), '"') for op in ops))
    if len(names) > LONGEST_NAMES or not names.isprintable() or '"???"' in names:
        return f"quantize.layer_params, with dtype:{dtype} for these layers and those before them"
    return shlex.quote(f"quantize.layer_params=[{{names:[{names}],dtype:{dtype}}}]")
