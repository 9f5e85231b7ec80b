"""The floor under which any run fails."""

import math

import numpy as np

from pipeline.engine.score import Score
from pipeline.errors import UserError
from pipeline.graph import DType
from pipeline.graph.parts import Part
from pipeline.targets import FLOAT
from stages.dump.blame import Collapse, collapses, explained
from stages.dump.written import Written

# Beyond this many characters, a setting is described and not spelled out.
LONGEST_NAMES = 200


def check_floor(written: Written, parts: list[Part], score: Score) -> None:
    floor = written.config.min_sqnr_db
    if floor is None or score.worst_sqnr_db >= floor:
        return
    worst = parts[int(np.argmin(score.part_sqnr_db))]
    found = collapses(written, worst, score.worst_sqnr_db)
    lines = [
        f"The output {worst.name!r} reaches {score.worst_sqnr_db:.1f} dB, under "
        f"dump.min_sqnr_db={floor:g}, so no model was written."
    ]
    if blamed := explained(written, found):
        lines += ["The tensors to blame:", *(f"  {line}" for line in blamed)]
    steps = [*_remedies(written, worst, found, floor), _lower_floor(score.worst_sqnr_db)]
    raise UserError("\n".join([*lines, "Try next:", *(f"  {step}" for step in steps)]))


def _lower_floor(reached: float) -> str:
    return f"dump.min_sqnr_db={math.floor(reached)} (or null), to accept the result as it is"


def _remedies(written: Written, worst: Part, found: list[Collapse], floor: float) -> list[str]:
    """The settings that this run has not used yet, the most likely first."""
    config, recipe = written.run.record.get("config", {}), written.solution.recipe
    if recipe is None:
        return ["quantize=QuantizeWithMinMax solver=sensitivity, with calibration samples"]
    scheme, steps = recipe.scheme, []
    if worst.mask is not None and scheme.output_types[worst.output] is not DType.float32:
        steps.append(
            "quantize.output_type=float32, so that the output's parts need no common scale"
        )
    if not scheme.guarded:
        steps.append("quantize.guards=true, so that masks and far-off constants set no scale")
    solver = config.get("solver", {})
    if len(scheme.levels) == 1 and solver.get("levels"):
        steps.append("solver.levels=null, to allow wider layers")
    if not solver.get("_target_", "").endswith(".Sensitivity"):
        steps.append("solver=sensitivity, which widens the layers that lose most")
    else:
        steps.append(f"solver.min_sqnr_db={floor + 10:g}, as the only goal and without a budget")
    if not config.get("refine", {}).get("enabled"):
        steps.append("refine=full, which evens out channels and improves rounding")
    if found:
        steps.append(_pin(written, found))
    return steps


def _pin(written: Written, found: list[Collapse]) -> str:
    """Widen the blamed layers, and those that make their inputs."""
    assert written.solution.recipe
    graph, recipe = written.reference.main, written.solution.recipe
    ops = [found[0].op, *(graph.producer[t] for t in found[0].op.sources if t in graph.producer)]
    ops += [collapse.op for collapse in found[1:]]
    current = recipe.layers(written.solution.layers).get(found[0].op.layer, recipe.scheme.default)
    wider = current.dtype.bits == 8 and DType.int16 in recipe.scheme.target.weights
    dtype = DType.int16 if wider else FLOAT.dtype
    names = ",".join(dict.fromkeys(f'"{op.layer}"' for op in ops))
    if len(names) > LONGEST_NAMES or "'" in names:
        return f"quantize.layer_params, with dtype:{dtype} for these layers and those before them"
    return f"'quantize.layer_params=[{{names:[{names}],dtype:{dtype}}}]'"
