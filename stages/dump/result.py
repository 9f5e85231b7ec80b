"""The dump stage."""

import importlib
from dataclasses import asdict, dataclass
from functools import partial, update_wrapper
from pathlib import Path
from types import ModuleType

import numpy as np

from pipeline.analysis.cost import cost_of
from pipeline.config import DumpConfig, Propagation
from pipeline.edits.edit import Edit
from pipeline.engine.piecewise import is_large
from pipeline.engine.score import Score, Scorer
from pipeline.errors import UserError, some
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.formats.flatbuffer.writer import write_model
from pipeline.formats.one.listing import list_operators
from pipeline.formats.one.quant_params import quant_params
from pipeline.formats.samples import Data
from pipeline.graph import Model
from pipeline.plan.apply import apply
from pipeline.plan.fill import floating
from pipeline.plan.plan import Plan
from pipeline.plan.recipe import Recipe
from pipeline.plan.solution import Solution
from pipeline.report.comparison import Comparison
from pipeline.report.summary import named
from pipeline.rewrite.base import rewritten
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target
from pipeline.targets.verify import faults, verify
from pipeline.util.files import replacing, sha256
from pipeline.util.workers import beside
from stages.dump.bundle import write_bundle
from stages.dump.c_text import check_names
from stages.dump.firmware import write_firmware
from stages.dump.floor import check_floor
from stages.dump.latency import record_latency
from stages.dump.written import Written

# The key that asks for each further file, and the module whose `write` makes it.
_WRITERS = {
    "visq": "visq",
    "enable_huffman_code": "huffman",
    "c_array": "c_array",
    "report": "report",
}


def _writer(name: str) -> ModuleType:
    """Import a writer only when it is asked for, as each brings its own libraries."""
    return importlib.import_module(f"stages.dump.{name}")


@dataclass
class Dump(DumpConfig, Stage):
    """This stage builds, checks and writes the result. A refused model leaves no model file."""

    checks = ("target",)
    needs = ("source", "model", "target", "data", "solution", "edits")
    borrows = unkeyed = ("model.path",)
    makes = ("result",)

    def check(self, target: Target) -> None:
        if self.enable_huffman_code:
            _writer("huffman").check(target)
        check_names(self.c_symbol, self.c_section)
        if (self.c_symbol or self.c_section) and not self.c_array:
            raise UserError("dump.c_symbol and dump.c_section need dump.c_array=true.")

    def run(
        self,
        run: Run,
        source: Model,
        model: Model,
        target: Target,
        data: Data,
        solution: Solution,
        edits: tuple[Edit, ...],
    ) -> Artifacts:
        target = solution.recipe.scheme.target if solution.recipe else target
        run.record |= {"target": target.name, "runtimes": target.runtimes}
        result = verified_result(run, source, target, solution, edits)
        run.record["runtimes"] = target.runs_on(result)
        path = run.directory / f"model{target.format.value}"
        origin, written = Path(self.borrowed["model.path"]), None
        reference = solution.recipe.model if solution.recipe else model
        try:
            with replacing(path) as scratch:
                write_model(result, scratch)
                digest, size = sha256(scratch), scratch.stat().st_size
                compared = Comparison(run, reference, result, data.scoring, digest)
                written = Written(
                    run, self, target, model, origin, data, solution, result, compared
                )
                run.record["cost"] = asdict(cost_of(result))
                self.judge(written, scratch, source)
                write_firmware(written)
                run.record["model"] = {"file": path.name, "bytes": size, "sha256": digest}
                write_bundle(written, scratch)
                run.write("operators.txt", list_operators(result))
                parameters = quant_params(result, huffman=self.enable_huffman_code)
                run.write("quant_params.json", parameters)
                for key, module in _WRITERS.items():
                    if getattr(self, key):
                        _writer(module).write(written)
        except BaseException as error:
            for key in ("model", "firmware"):
                run.record.pop(key, None)
            if self.report and written and isinstance(error, UserError):
                _writer("report").write(written, failure=str(error))
            raise
        return {"result": result}

    def judge(self, written: Written, path: Path, source: Model) -> None:
        """Record the figures of the file `path`, and raise a `UserError` if it is to be refused."""
        # The report's passes run meanwhile, but not while the result is timed.
        shown = self.report and self.layer_errors and not is_large(written.model)
        with beside(lambda: shown and written.comparison.layer_errors) as compared:
            judge(written, path)
            compared()
        if self.latency:
            record_latency(written, source)


def verified_result(
    run: Run, source: Model, target: Target, solution: Solution, edits: tuple[Edit, ...]
) -> Model:
    """Apply the plan and then the edits, and hold the final model to the target's kernels."""
    result, advice = source, ""
    if recipe := solution.recipe:
        plan = recipe.plan(solution.layers)
        result = apply(plan)
        if recipe.ranges.observed and recipe.propagation is not Propagation.full:
            advice = "Use propagate=full."
        _describe(run, recipe, plan)
    # A fault that a quantized operator has in the source is not this run's doing.
    stored = () if recipe and recipe.ranges.observed else source.operators
    inherited = {op.layer for op in stored if any(faults(op, target))}
    for edit in edits:
        step = partial(edit.apply, target=target, note=run.note)
        result = rewritten(result, update_wrapper(step, type(edit), updated=()))
    result = target.export(result) if edits else result
    verify((op for op in result.operators if op.layer not in inherited), target, advice)
    return result


def _describe(run: Run, recipe: Recipe, plan: Plan) -> None:
    run.record["layers"] = {op.layer: str(mode) for op, mode in plan.modes.items()}
    if recipe.joined:
        names = some(recipe.joined, 4)
        run.note(f"{names} run wide: they join an output from parts of very different range.")
    if not recipe.ranges.observed:
        if not (plan.weights or plan.matrices):
            run.note("The model has no float weights, so nothing was quantized.")
        default = recipe.scheme.default
        if wider := [
            op for op, x in plan.modes.items() if 32 > x.weights.bits > default.weights.bits
        ]:
            run.note(
                f"{named(list(map(repr, wider)))} keep 8 bits: they have no fast 4-bit kernel."
            )
    elif left := floating(plan):
        run.record["float_operators"] = list(map(repr, left))
        run.note(
            f"{len(left)} of the operators stay float32: {named(run.record['float_operators'])}."
        )


def judge(written: Written, path: Path) -> None:
    """Score the file on its target's runtime, and hold it to the floor, the goal and the budget."""
    run, samples, solution = written.run, written.data.scoring, written.solution
    runtime, digest, score = written.target.runtime, written.comparison.key, None
    if samples:
        scorer = Scorer(written.model, samples)

        def measure() -> Arrays:
            try:
                return scorer.score(runtime.load(read_model(path)), detailed=True).arrays()
            except UserError:
                runtime.check(path, written.result, written.model, None)  # It may know why.
                raise

        score = Score(**run.memo(measure, "score", digest, shared=True))
        split = "held-back" if written.data.validation else "calibration"
        run.record["error"] = {**scorer.summary(score), "split": split}
        check_floor(written, scorer.parts, score)

    def check() -> Arrays:  # Only a pass reaches the cache.
        note = runtime.check(path, written.result, written.model, samples)
        return {"note": np.array(note)} if note else {}

    for note in run.memo(check, "runtime", digest, shared=True).values():
        run.note(note.item())
    if broken := solution.budget.broken(solution.budget.spent(written.result, runtime)):
        raise UserError(
            f"The model is over its budget: it takes {' and '.join(broken)}. "
            "Raise the budget, or relax the error goal; solver=sensitivity searches within it."
        )
    if (limit := solution.limit) and score and limit.missed(score):
        raise UserError(
            f"{limit.goal} is not met: the model reaches {score.describe(limit.figure)}. "
            "solver=sensitivity searches for one that does."
        )
