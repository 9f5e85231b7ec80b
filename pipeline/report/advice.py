"""Finds the settings that would let a run reach the goal or the floor that it missed.

Each suggestion has been tried: its model was built from the run's recipe, and scored.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from pipeline.errors import UserError
from pipeline.graph import FLOAT, DType, Mode, Model
from pipeline.plan.fill import touches_float
from pipeline.plan.recipe import Layers, Recipe
from pipeline.plan.scheme import Scheme
from pipeline.plan.solution import Solution
from pipeline.util.text import printable

Verdict = Callable[[Model], str | None]
"""Scores a candidate. It words the figure that the candidate reaches, or gives None if it fails."""

_Change = Callable[[Scheme], Scheme]


def try_next(*steps: str) -> list[str]:
    return ["Try next:", *(f"  {printable(step, keep='')}" for step in steps)]


def tried(verdict: Verdict, recipe: Recipe, layers: Layers) -> str | None:
    """The verdict on one choice. One that cannot be built, or run, fails."""
    with suppress(UserError):
        return verdict(recipe.build(layers))
    return None


def remedies(solution: Solution, verdict: Verdict, goal: str = "") -> list[str]:
    """List the fewest keys with which a model passes, as one line, if there are any.

    `goal` holds the keys that make the search aim for what `verdict` asks, if the run's do not.
    """
    recipe = solution.recipe
    if recipe is None or not recipe.ranges.observed:
        return []
    changes = dict(_changes(recipe.scheme))
    # With these keys, a search may widen any layer.
    solver = ["solver=sensitivity"] * (not solution.by_sensitivity)
    search = " ".join(
        [*solver, *(f"solver.{key}=null" for key in solution.budget.limits), goal]
    ).strip()

    def reached(keys: list[str]) -> str | None:
        scheme = recipe.scheme
        for key in filter(changes.__contains__, keys):
            scheme = changes[key](scheme)
        changed = replace(recipe, scheme=scheme)
        return tried(verdict, changed, _widest(changed) if search in keys else solution.layers)

    needed = [*changes, search]
    if not (figure := reached(needed)):
        return []
    for key in filter(None, list(needed)):
        if (others := [other for other in needed if other != key]) and (found := reached(others)):
            needed, figure = others, found
    up_to = "up to " * (search in needed)
    return [f"{line}  # reaches {up_to}{figure}"] if (line := " ".join(needed).strip()) else []


def _changes(scheme: Scheme) -> Iterator[tuple[str, _Change]]:
    """The keys that hold a run back and that its target can do without, the least welcome first."""
    target = scheme.target
    if 32 in target.levels and target.runs_float and not scheme.allow_float:
        yield "quantize.allow_float=true", lambda s: replace(s, allow_float=True)
    if scheme.one_compatible:
        yield "quantize.guards=true", lambda s: replace(s, one_compatible=False)
    if any(mode != FLOAT for mode in scheme.pins.values()):
        yield "quantize.layer_params=[] quantize.quant_config=null", lambda s: replace(s, pins={})
    if scheme.allow_float or DType.int16 in target.io_types:
        wide = DType.float32 if scheme.allow_float else DType.int16

        def widened(types: tuple[DType, ...]) -> tuple[DType, ...]:
            return tuple(wide if dtype in (DType.int8, DType.uint8) else dtype for dtype in types)

        if widened(scheme.input_types) != scheme.input_types:
            yield (
                f"quantize.input_type={wide}",
                lambda s: replace(s, input_types=widened(s.input_types)),
            )
        if widened(scheme.output_types) != scheme.output_types:
            yield (
                f"quantize.output_type={wide}",
                lambda s: replace(s, output_types=widened(s.output_types)),
            )
    levels = {level: target.levels_like(scheme.default)[level] for level in target.default_levels}
    if levels.keys() - scheme.levels.keys():
        yield (
            "solver.levels=null",
            lambda s: replace(s, levels=levels, float_as_last_resort=s.allow_float),
        )


def _widest(recipe: Recipe) -> Mapping[str, Mode]:
    """The choice with the most bits that a search could make."""
    scheme = recipe.scheme
    modes = [mode for mode in scheme.levels.values() if mode.is_integer or scheme.allow_float]
    modes += [FLOAT] * (scheme.float_as_last_resort and not scheme.one_compatible)
    mode = max(modes, key=lambda mode: mode.bits, default=scheme.default)
    operators = list(filter(touches_float, recipe.model.operators))
    stuck = {op.layer for op in operators if mode != FLOAT and recipe.resolve(op, mode) == FLOAT}
    return {op.layer: mode for op in operators if op.layer not in stuck}
