"""The stage of the six algorithms that need neither samples nor a solver."""

from dataclasses import dataclass

from pipeline.config import RefineConfig
from pipeline.config.stages import BUDGET_KEYS, ERROR_KEYS
from pipeline.config.tuning import TUNING
from pipeline.errors import UserError
from pipeline.graph import FLOAT, Model
from pipeline.graph.mode import Compute
from pipeline.plan.costs import Times
from pipeline.plan.ranges import Ranges
from pipeline.plan.recipe import Layers, Recipe
from pipeline.plan.scheme import Scheme
from pipeline.plan.solution import Solution
from pipeline.plan.weights import with_stored_weights
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target
from stages.quantize.chain import EDITS, Chain
from stages.quantize.idle_keys import idle_keys


@dataclass
class NoRefinement(RefineConfig, Stage):
    """This stage stands in the `refine` group of these algorithms, to refuse `refine=full`."""

    def check(self) -> None:
        raise UserError(
            "Refinement goes with quantize=QuantizeWithMinMax, as the other algorithms work on the "
            "model alone. Use refine=none; or, for refined weights under float activations, "
            "QuantizeWithMinMax with solver.levels=[weights8] on target=litert."
        )


@dataclass
class DataFree(Chain):
    """This stage makes the solution itself, as these algorithms leave nothing to search for."""

    borrows = ("solver", "calibrate", "propagate", "refine")
    checks = needs = ("source", "model", "target")
    makes = ("solution", "edits")

    def refuse_solver(self) -> None:
        solver = self.borrowed["solver"]
        goals = [key for key in (*ERROR_KEYS, *BUDGET_KEYS) if solver.get(key) is not None]
        if solver.get("searches") or goals:
            raise UserError(
                f"quantize={self.algorithm} has no modes to choose, so it takes no "
                f"{f'solver.{goals[0]}' if goals else 'solver but solver=none'}. "
                "Solvers go with quantize=QuantizeWithMinMax; dump.min_sqnr_db sets a floor here."
            )

    def refuse_idle_keys(self) -> None:
        """Refuse the keys of the stages that do not run."""
        # experiment=one sets ONE's calibration, whatever the algorithm.
        groups = {g: keys for g, keys in self.borrowed.items() if self.guards or g != "calibrate"}
        for key, _ in idle_keys(groups):
            raise UserError(
                f"{key} has no effect on quantize={self.algorithm}, which works on the model "
                "alone. It goes with quantize=QuantizeWithMinMax."
            )

    def start(self, source: Model, model: Model) -> Model:
        """Return the model to begin with: the source for an edit, or else the float model."""
        if self.algorithm in EDITS:
            return source
        # ONE leaves an operator alone if its weights are integers already.
        return model if self.guards else with_stored_weights(model, source)

    def check(self, source: Model, model: Model, target: Target) -> None:
        self.refuse_solver()
        self.refuse_idle_keys()
        start = self.start(source, model)
        if sparse := next((t for t in start.tensors if t.is_sparse and t.is_quantized), None):
            raise UserError(
                f"quantize={self.algorithm} cannot edit the sparse integers of {sparse.name!r}. "
                "Quantize the float model, and name this algorithm in quantize.then."
            )
        self.check_algorithms(start, target)

    def run(self, run: Run, source: Model, model: Model, target: Target) -> Artifacts:
        self.declare(run)
        start, recipe = self.start(source, model), None
        if self.algorithm not in EDITS:
            scheme = self.scheme(start, target)
            recipe = Recipe(start, scheme, Ranges({}), widened=_faster_in_float(start, scheme))
        return {"solution": Solution(recipe), "edits": self.edits}


def _faster_in_float(model: Model, scheme: Scheme) -> Layers:
    """The layers on which a dynamic-range kernel is slower than float arithmetic."""
    if scheme.target.times is None:
        return {}
    time = Times(scheme.target.times).within(model).operator
    return {
        op.layer: scheme.target.levels["weights8"]
        for op in model.operators
        if (mode := scheme.mode(op)).compute is Compute.dynamic
        and time(op, mode) > time(op, FLOAT) + TUNING.least_microseconds
    }
