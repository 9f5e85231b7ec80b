"""Suggests the settings to try after a run has missed its goal or its floor."""

from pipeline.graph import FLOAT
from pipeline.plan.solution import Solution
from pipeline.util.text import printable


def try_next(*steps: str) -> list[str]:
    return ["Try next:", *(f"  {printable(step, keep='')}" for step in steps)]


def remedies(solution: Solution) -> list[str]:
    """List the settings that held a run back, the most likely first."""
    recipe = solution.recipe
    if recipe is None or not recipe.ranges.observed:
        return ["quantize=QuantizeWithMinMax solver=sensitivity, with calibration samples"]
    scheme, offered = recipe.scheme, recipe.scheme.target.levels
    steps = [
        f"a {'smaller' if 'min' in key else 'larger'} solver.{key}"
        for key in solution.budget.limits
    ]
    if any(mode != FLOAT for mode in scheme.pins.values()):
        steps.append("fewer layers in quantize.layer_params or quantize.quant_config")
    for key, types in (("input", scheme.input_types), ("output", scheme.output_types)):
        if any(dtype.bits == 8 for dtype in types):
            steps.append(f"quantize.{key}_type=float32, as no layer can undo an 8-bit {key}")
    if scheme.one_compatible:
        steps.append("quantize.guards=true, so that masks and far-off constants set no scale")
    if max(offered[x].bits for x in scheme.levels) < max(x.bits for x in offered.values()):
        steps.append("solver.levels=null, to allow wider layers")
    if 32 in offered and not scheme.allow_float:
        steps.append("quantize.allow_float=true, to allow float layers")
    if not solution.by_sensitivity:
        steps.append("solver=sensitivity, which widens the layers that lose most")
    if not recipe.refined:
        steps.append("refine=full, which evens out channels and improves rounding")
    return steps
