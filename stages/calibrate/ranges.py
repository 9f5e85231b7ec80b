"""The calibrate stage."""

from dataclasses import dataclass

import numpy as np

from pipeline.analysis.control_flow import initializers
from pipeline.config import CalibrateConfig, CalibrationMode, QuantizeConfig
from pipeline.engine.extremes import extremes
from pipeline.errors import UserError, some
from pipeline.formats.samples import Data, Samples
from pipeline.graph import Array, Model, Range, Tensor
from pipeline.graph.ops import COMPOSITE
from pipeline.plan.calibration import min_max, ranges_from
from pipeline.plan.scheme import Scheme
from pipeline.plan.weights import weights_on_grid, with_stored_weights
from pipeline.rewrite.base import rewritten
from pipeline.rewrite.empty_rows import without_empty_rows
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage, instantiate
from pipeline.targets import Target
from stages.calibrate.recorded import recorded_ranges, write_recorded
from stages.calibrate.reductions import moving_average, percentile


@dataclass
class Calibrate(CalibrateConfig, Stage):
    """This stage measures each activation's range on the samples, or reads recorded ones."""

    needs = ("source", "model", "target", "data")
    makes = ("ranges",)
    borrows = unkeyed = ("quantize", "dump.recorded")

    def check(self) -> None:
        if not 0 <= self.min_percentile <= 100 or not 0 <= self.max_percentile <= 100:
            raise UserError("calibrate.min_percentile and max_percentile must be from 0 to 100.")
        if self.moving_avg_batch < 1:
            raise UserError("calibrate.moving_avg_batch must be at least 1.")
        if not 0 <= self.moving_avg_const <= 1:
            raise UserError("calibrate.moving_avg_const must be from 0 to 1.")

    def run(self, run: Run, source: Model, model: Model, target: Target, data: Data) -> Artifacts:
        if data.calibration is None:
            ranges = recorded_ranges(model)
        else:
            ranges = ranges_from(self.records(run, model, target, data.calibration), self.reduce)
        if self.borrowed["dump.recorded"]:
            path = run.directory / "recorded.circle"
            write_recorded(with_stored_weights(model, source), ranges, path)
        composites = [op for op in model.operators if op.code == COMPOSITE]
        if composites:
            run.note("The bodies of StableHLO composites stay float32; rewrite=full inlines them.")
        bodies = {model.graphs[index] for op in composites for index in op.subgraphs}
        no_branches = initializers(model) | bodies
        missed = [
            repr(graph.name or f"subgraph {index}")
            for index, graph in enumerate(model.graphs)
            if graph not in no_branches
            and any(t.is_float and t not in ranges.observed for t in graph.producer)
        ]
        if missed:
            run.note(
                f"Calibration never entered the branch {some(missed)}, so it stays float32. "
                "Add samples that take it, unless it uses variables: those are never entered."
            )
        return {"ranges": ranges}

    def records(
        self, run: Run, model: Model, target: Target, samples: Samples
    ) -> dict[Tensor, Array]:
        settings = self.borrowed["quantize"]
        observed, variant = model, [str(settings["guards"])]
        if self.rounded_weights:
            scheme = Scheme.of(instantiate(QuantizeConfig, "quantize", settings), model, target)
            on_grid = weights_on_grid(model, scheme.mode).items()
            observed = model.replacing({op: [op.with_weights(weights)] for op, weights in on_grid})
            variant.append(repr((scheme.default, scheme.pins)))
        if settings["guards"]:
            observed = rewritten(observed, without_empty_rows)
        run.depends_on(variant)

        def measure() -> Arrays:
            measured = extremes(observed, samples)
            rows = [measured.get(tensor, np.empty((0, 5), "f4")) for tensor in model.activations]
            return {"counts": np.array(list(map(len, rows))), "rows": np.concatenate(rows)}

        kept = run.memo(measure, "extremes", variant, shared=True)
        pieces = np.split(kept["rows"], np.cumsum(kept["counts"])[:-1])
        return {t: rows for t, rows in zip(model.activations, pieces, strict=True) if len(rows)}

    def reduce(self, minima: Array, maxima: Array) -> Range:
        if self.mode is CalibrationMode.percentile:
            return percentile(minima, self.min_percentile), percentile(maxima, self.max_percentile)
        if self.mode is CalibrationMode.moving_average:
            settings = self.moving_avg_batch, self.moving_avg_const
            low = moving_average(minima, np.minimum, *settings)
            return low, moving_average(maxima, np.maximum, *settings)
        return min_max(minima, maxima)
