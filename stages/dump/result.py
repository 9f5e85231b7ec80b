"""The dump stage."""

import importlib
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import ModuleType

from pipeline.cache import Arrays
from pipeline.config import DumpConfig, Propagation
from pipeline.engine.score import Score, Scorer
from pipeline.engine.session import Session
from pipeline.errors import UserError, some
from pipeline.files import replacing, sha256
from pipeline.formats.reader import read_model
from pipeline.formats.samples import Data
from pipeline.formats.writer import write_model
from pipeline.graph import Model
from pipeline.graph.cost import cost_of
from pipeline.graph.listing import list_operators
from pipeline.plan.apply import apply
from pipeline.plan.fill import floating
from pipeline.plan.holder import QuantParamHolder
from pipeline.plan.recipe import Layers, Recipe
from pipeline.plan.solution import Solution
from pipeline.run import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target
from pipeline.targets.verify import verify
from stages.dump.delegate import check_delegate
from stages.dump.floor import check_floor
from stages.dump.written import Written

# The key that asks for each further file, and the module whose `write` makes it.
_WRITERS = {
    "visq": "visq",
    "enable_huffman_code": "huffman",
    "c_array": "c_array",
    "report": "report",
}
# Past this many characters, the summary counts operators instead of naming them.
_LONGEST_LIST = 200


def _writer(name: str) -> ModuleType:
    """Imported only when asked for, as each brings its own libraries."""
    return importlib.import_module(f"stages.dump.{name}")


@dataclass
class Dump(DumpConfig, Stage):
    """The model gets its name last, so it exists only if everything before went well."""

    checks = ("target",)
    needs = ("source", "model", "target", "data", "solution", "finish")
    makes = ("result",)

    def check(self, target: Target) -> None:
        if self.enable_huffman_code:
            _writer("huffman").check(target)

    def run(
        self,
        run: Run,
        source: Model,
        model: Model,
        target: Target,
        data: Data,
        solution: Solution,
        finish: Callable[[Model], Model],
    ) -> Artifacts:
        result = integer_model(run, solution.recipe, solution.layers) if solution.recipe else source
        result = replace(finish(result), format=target.format)
        path = run.directory / f"model{target.format.value}"
        try:
            with replacing(path) as partial:
                write_model(result, partial)
                written = Written(run, self, target, model, data, solution, result, sha256(partial))
                run.record["cost"] = asdict(cost_of(result))
                score = scored(written, partial)
                check_delegate(written)
                if solution.confirm:
                    solution.confirm(result, score)
                size = partial.stat().st_size
                run.record["model"] = {"file": path.name, "bytes": size, "sha256": written.digest}
                run.write("operators.txt", list_operators(result))
                run.write("quant_params.json", quant_params(result, self.enable_huffman_code))
                for key, module in _WRITERS.items():
                    if getattr(self, key):
                        _writer(module).write(written)
        except BaseException as error:
            run.record.pop("model", None)
            if self.report and isinstance(error, UserError) and "cost" in run.record:
                _writer("report").write(written, failure=str(error))
            raise
        return {"result": result}


def integer_model(run: Run, recipe: Recipe, layers: Layers) -> Model:
    plan = recipe.plan(layers)
    result = apply(plan)
    full = recipe.propagation is Propagation.full
    verify(result, recipe.scheme.target, "" if full else "Use propagate=full.")
    run.record["layers"] = {op.layer: str(found) for op, found in plan.precisions.items()}
    if recipe.joined:
        names = some(recipe.joined, 4)
        run.note(f"{names} run wide: they join an output from parts of very different range.")
    if left := floating(plan):
        run.record["float_operators"] = list(map(repr, left))
        counts = [f"{count} {kind}" for kind, count in Counter(op.label for op in left).items()]
        listed = some(left if len(repr(left)) <= _LONGEST_LIST else counts)
        run.note(f"{len(left)} of the operators stay float32: {listed}.")
    return result


def scored(written: Written, path: Path) -> Score | None:
    """Score the file as written: on LiteRT's own kernels if it is a LiteRT model."""
    run, data = written.run, written.data
    if data.scoring is None:
        return None
    scorer = Scorer(written.model, data.scoring)

    def measure() -> Arrays:
        return scorer.score(Session.of(read_model(path)), detailed=True).arrays()

    score = Score(**run.memo(measure, "score", written.digest, shared=True))
    split = "held-back" if data.validation else "calibration"
    run.record["error"] = {**scorer.summary(score), "split": split}
    check_floor(written, scorer.parts, score)
    return score


def quant_params(model: Model, huffman: bool) -> str:
    """One line for each operator."""
    rows = (
        json.dumps({"subgraph": index, "name": op.name, "code": op.label, **holder.to_json()})
        for index, graph in enumerate(model.graphs)
        for op in graph.operators
        for holder in [QuantParamHolder.of(op, huffman=huffman)]
    )
    return '{"operators": [\n' + ",\n".join(rows) + "\n]}\n"
