"""job=evaluate scores a quantized model, from any tool, against its float original."""

from dataclasses import asdict, dataclass
from pathlib import Path

from pipeline.analysis.cost import cost_of
from pipeline.config import JobConfig
from pipeline.engine.blocks import slow_blocks
from pipeline.engine.layer_errors import layer_errors
from pipeline.engine.score import Scorer
from pipeline.errors import UserError, some
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.formats.samples import Data, Samples
from pipeline.graph import Model
from pipeline.language.score import LanguageScorer
from pipeline.language.texts import Texts
from pipeline.report.summary import error_rows, labelled, time_rows
from pipeline.rewrite.normalize import normalize
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets.auto import target_for
from pipeline.util.names import short_name
from stages.jobs.pairing import paired_with

SHOWN_LAYERS = 10
FAR_WORSE_DB = 20


@dataclass
class Evaluate(JobConfig, Stage):
    quantized_path: str | None = None
    layer_samples: int = 32

    checks = ("model",)
    needs = ("source", "model", "data")

    def check(self, model: Model) -> None:
        if self.layer_samples < 0:
            raise UserError(f"job.layer_samples is {self.layer_samples}. Give 0 or more.")
        if any(tensor.is_quantized for tensor in model.activations):
            raise UserError(
                "model.path is a quantized model. Give the float original there, and the "
                "quantized one as job.quantized_path."
            )

    def run(self, run: Run, source: Model, model: Model, data: Data) -> Artifacts:
        if not self.quantized_path:
            raise UserError("job=evaluate needs job.quantized_path: the model to score.")
        if not (data.scoring or isinstance(data, Texts)):
            raise UserError("job=evaluate needs samples. Set data.path.")
        path = Path(self.quantized_path).expanduser()
        if path.is_file():
            run.reads("job.quantized_path", path, travels=False)
        quantized = read_model(path, scratch=run.directory)
        runtime = target_for(quantized.format).runtime
        run.record |= {
            "evaluated": {"path": str(path), "bytes": path.stat().st_size},
            "engine": runtime.name,
            "cost": asdict(cost_of(quantized)),
        }
        if slow := slow_blocks(quantized):
            run.note(
                f"XNNPACK does not take the blocks of {some(slow, 3)}. They were scored in float, "
                "and not timed: LiteRT's built-in kernel is hundreds of times slower."
            )
        if isinstance(data, Texts):
            scorer = LanguageScorer(model, data, run.memo)
            run.record["error"] = scorer.score(quantized, runtime)
            run.record |= {"latency": scorer.latency} if scorer.latency else {}
        elif data.scoring:
            self.compare(run, source, model, quantized, data.scoring)
        if slow:
            run.record.pop("latency", None)
        print(self.summary(run, len(model.main.producer)))
        return {}

    def compare(
        self, run: Run, source: Model, model: Model, quantized: Model, samples: Samples
    ) -> None:
        """Record the error of the outputs and of each layer, and the time."""
        runtime = target_for(quantized.format).runtime
        simulated = paired_with(normalize(quantized), model)
        scorer = Scorer(model, samples)
        deployed = simulated if runtime.is_simulated else paired_with(quantized, model)
        session = runtime.load(deployed)
        run.record["error"] = scorer.summary(scorer.score(session, detailed=True))
        if latency := runtime.latency(deployed, source, samples[0]):
            run.record["latency"] = asdict(latency)
        errors = []
        if self.layer_samples:
            errors = layer_errors(model, simulated, samples.spread(self.layer_samples))
        run.record["layer_errors"] = [
            {
                "name": error.tensor.name,
                "dtype": str(error.quantized.dtype),
                "sqnr_db": error.sqnr_db,
                "mse": float(error.mse.mean()),
                "mpeir": float(error.mpeir.mean()),
            }
            for error in errors
        ]

    def summary(self, run: Run, tensors: int) -> str:
        record = run.record
        error, layers = record["error"], record.get("layer_errors")
        size, wide = record["evaluated"]["bytes"], record["cost"]["wide_mac_share"]
        rows = error_rows(error, f"samples, by {record['engine']}")
        rows |= time_rows(record.get("latency"))
        rows["size"] = f"{size:,} bytes"
        if layers is not None:
            rows["size"] += f", {wide:.1%} of the multiply-accumulates wide"
        if layers is not None and self.layer_samples:
            worst = sorted(layers, key=lambda layer: layer["sqnr_db"])[:SHOWN_LAYERS]
            rows["layers"] = f"{len(layers)} of {tensors} match by name"
            rows["layers"] += "; the worst:" * bool(worst) + "".join(
                f"\n{x['sqnr_db']:12.1f} dB  {x['dtype']:<8}{short_name(x['name'])!r}"
                for x in worst
            )
            if worst and worst[0]["sqnr_db"] < error["worst_output_sqnr_db"] - FAR_WORSE_DB:
                rows["note"] = (
                    "A layer far worse than the outputs may have been rescaled on purpose, "
                    "as refine.equalize does."
                )
        notes = (("note", note) for note in run.notes)
        return labelled([*rows.items(), *notes, ("result", run.directory / "result.json")])
