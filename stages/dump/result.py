"""The dump stage."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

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
from pipeline.plan.recipe import Recipe
from pipeline.plan.solution import Solution
from pipeline.run import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target
from pipeline.targets.verify import verify


@dataclass
class Dump(DumpConfig, Stage):
    """The model gets its name last, so it exists only if everything before went well."""

    needs = ("source", "model", "target", "data", "solution", "finish")
    makes = ("result",)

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
        result = self.integer_model(run, solution.recipe, solution) if solution.recipe else source
        result = replace(finish(result), format=target.format)
        name = f"model{target.format.value}"
        with replacing(run.directory / name) as partial:
            write_model(result, partial)
            run.record["cost"] = asdict(cost_of(result))
            facts = {"file": name, "bytes": partial.stat().st_size, "sha256": sha256(partial)}
            score = self.score(run, model, partial, data, facts["sha256"])
            if solution.confirm:
                solution.confirm(result, score)
            run.write("operators.txt", list_operators(result))
            run.write("quant_params.json", quant_params(result))
        run.record["model"] = facts
        return {"result": result}

    def integer_model(self, run: Run, recipe: Recipe, solution: Solution) -> Model:
        plan = recipe.plan(solution.layers)
        result = apply(plan)
        full = recipe.propagation is Propagation.full
        verify(result, recipe.scheme.target, "" if full else "Use propagate=full.")
        run.record["layers"] = {op.layer: str(found) for op, found in plan.precisions.items()}
        if left := floating(plan):
            run.record["float_operators"] = list(map(repr, left))
            run.note(f"{len(left)} of the operators stay float32: {some(left, 4)}.")
        return result

    def score(self, run: Run, model: Model, path: Path, data: Data, digest: object) -> Score | None:
        """Score the file as written: on LiteRT's own kernels if it is a LiteRT model."""
        if data.scoring is None:
            return None
        scorer = Scorer(model, data.scoring)
        score = Score(
            **run.memo(
                lambda: scorer.score(Session.of(read_model(path)), detailed=True).arrays(),
                "score",
                digest,
                shared=True,
            )
        )
        split = "held-back" if data.validation else "calibration"
        run.record["error"] = {**scorer.summary(score), "split": split}
        if self.min_sqnr_db is not None and score.worst_sqnr_db < self.min_sqnr_db:
            worst = scorer.parts[int(np.argmin(score.part_sqnr_db))]
            raise UserError(
                f"The output {worst.name!r} reaches {score.worst_sqnr_db:.1f} dB, under "
                f"dump.min_sqnr_db={self.min_sqnr_db:g}, so no model was written."
            )
        return score


def quant_params(model: Model) -> str:
    """One line for each operator."""
    rows = (
        json.dumps({"subgraph": index, "name": op.name, "code": op.label, **holder.to_json()})
        for index, graph in enumerate(model.graphs)
        for op in graph.operators
        for holder in [QuantParamHolder.of(op)]
    )
    return '{"operators": [\n' + ",\n".join(rows) + "\n]}\n"
