"""Fails a run whose result is under the floor, `dump.min_sqnr_db`."""

import math
import shlex

import numpy as np

from pipeline.compose.loader import quoted
from pipeline.engine.score import Score, Scorer
from pipeline.errors import UserError
from pipeline.formats.task import Part
from pipeline.graph import FLOAT, Model
from pipeline.plan.recipe import Layers, Recipe
from pipeline.report.advice import Verdict, remedies, tried, try_next
from pipeline.report.diagnosis import Collapse, collapses, explained
from pipeline.stage import literal
from pipeline.util.names import short_name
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
    assert written.data.scoring is not None
    scorer = Scorer(written.model, written.data.scoring)

    def passes(model: Model) -> str | None:
        decibels = scorer.score(written.target.runtime.load(model)).worst_sqnr_db
        return f"{decibels:.1f} dB" if decibels >= floor else None

    goal = f"solver.min_sqnr_db={floor:g}"
    if solution.limit and (key := solution.limit.goal.partition("=")[0]) != "solver.min_sqnr_db":
        goal += f" {key}=null"
    steps = remedies(solution, passes, goal)
    if blamed and solution.recipe and solution.recipe.ranges.observed:
        steps += _pins(solution.recipe, solution.layers, blamed, passes)
    steps.append(f"dump.min_sqnr_db={math.floor(reached)}  # accepts the result as it is")
    verdict = (
        f"The output {short_name(worst.name)!r} reaches {reached:.1f} dB, under "
        f"dump.min_sqnr_db={floor:g}, so no model was written."
    )
    raise UserError("\n".join([verdict, *explained(written.comparison, blamed), *try_next(*steps)]))


def _pins(recipe: Recipe, layers: Layers, blamed: list[Collapse], passes: Verdict) -> list[str]:
    """Spell a setting that widens the blamed layers and those before them, if that is enough."""
    graph, target = recipe.model.main, recipe.scheme.target
    ops = [blamed[0].op, *(graph.producer[t] for t in blamed[0].op.operands if t in graph.producer)]
    chosen = dict.fromkeys(op.layer for op in (*ops, *(collapse.op for collapse in blamed[1:])))
    names = ",".join(quoted(literal(layer), '"') for layer in chosen)
    wider = "weights8" if target.for_speed else 16
    modes = {"int16" if wider == 16 else wider: target.levels.get(wider), "float32": FLOAT}
    for dtype, mode in modes.items():
        if mode and (figure := tried(passes, recipe, {**layers, **dict.fromkeys(chosen, mode)})):
            setting = shlex.quote(f"quantize.layer_params=[{{names:[{names}],dtype:{dtype}}}]")
            if len(names) > LONGEST_NAMES or not names.isprintable() or '"???"' in names:
                setting = f"quantize.layer_params, with {dtype} for these layers and those before"
            return [f"{setting}  # reaches {figure}"]
    return []
