"""The stage of QuantizeWithMinMax: integer weights and activations, from the calibrated ranges."""

from dataclasses import dataclass

from pipeline.config import Algorithm
from pipeline.config.stages import Propagation
from pipeline.edits.edit import Edit
from pipeline.edits.task_inputs import task_edits
from pipeline.graph import DType, Model
from pipeline.plan.ranges import Ranges
from pipeline.plan.recipe import Recipe
from pipeline.plan.scheme import Scheme, allowed_levels
from pipeline.run.context import Run
from pipeline.stage import Artifacts
from pipeline.targets import Target
from pipeline.targets.portable import portable
from stages.quantize.chain import Chain
from stages.quantize.idle_keys import idle_keys


@dataclass
class QuantizeWithMinMax(Chain):
    """This stage makes the recipe that refinement and the solver then work on."""

    borrows = ("solver.levels", "solver.searches", "propagate.mode", "calibrate", "refine")
    unkeyed = (*Chain.unkeyed, "solver.searches", "calibrate", "refine")
    checks = ("model", "target")
    needs = ("model", "target", "ranges")
    makes = ("recipe", "edits")

    def check(self, model: Model, target: Target) -> None:
        self.check_algorithms(model, target)
        self.all_edits(model, self.scheme(model, target))

    def scheme(self, model: Model, target: Target) -> Scheme:
        tied = self.borrowed["propagate.mode"] == Propagation.full.name
        return super().scheme(
            model, portable(target) if self.portable and self.guards and tied else target
        )

    def all_edits(self, model: Model, scheme: Scheme) -> tuple[Edit, ...]:
        for_tasks = self.follow_metadata and Algorithm.ConvertToFakeQuantizedModel not in self.then
        return (*task_edits(model, scheme), *self.edits) if for_tasks else self.edits

    def run(self, run: Run, model: Model, target: Target, ranges: Ranges) -> Artifacts:
        self.declare(run)
        for key, reason in idle_keys({g: self.borrowed[g] for g in ("calibrate", "refine")}):
            run.note(f"{key} has no effect {reason}.")  # No error: a sweep may cover both cases.
        narrower = {4, 8} & set(allowed_levels(self.borrowed["solver.levels"], target))
        if self.output_model_dtype is DType.int16 and self.borrowed["solver.searches"] and narrower:
            run.note(
                "solver.levels lets the search go below quantize.output_model_dtype=int16. "
                "solver.levels=[16] keeps every layer at 16 bits."
            )
        scheme = self.scheme(model, target)
        run.depends_on(scheme.target.runtime.name)  # An extra that is installed later changes it.
        return {"recipe": Recipe(model, scheme, ranges), "edits": self.all_edits(model, scheme)}
