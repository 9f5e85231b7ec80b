"""The refine stage: each step stays only if it does not raise the error on held-back samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
from threadpoolctl import threadpool_limits

from pipeline.cache import Arrays
from pipeline.config import RangeRule, RefineConfig
from pipeline.engine.steering import unsteered
from pipeline.errors import UserError
from pipeline.formats.samples import Data, Samples
from pipeline.graph import Range, Tensor
from pipeline.graph.liveness import divisible
from pipeline.plan.groups import Group, groups_of
from pipeline.plan.recipe import Recipe
from pipeline.run import Run
from pipeline.stage import Artifacts, Stage
from stages.refine.channels import by_tensor, measure_channels, with_channels
from stages.refine.clipping import by_output
from stages.refine.equalize import equalize
from stages.refine.fits import Fits, Fitter
from stages.refine.fitting import Method
from stages.refine.fusion import fuse
from stages.refine.gate_budget import affordable_gates
from stages.refine.gates import wanting_gates, with_gates
from stages.refine.histograms import Histogram, histograms
from stages.refine.judge import Judge, Noise
from stages.refine.logits import with_logit_ranges
from stages.refine.widening import with_wide_outputs, with_wide_variances

# Fewer samples say too little of each channel's range, and of the tails.
FEWEST_SAMPLES = 8


@dataclass
class Refine(RefineConfig, Stage):
    """Ignores the user's layer settings, so that a solver's result, fed back, gives its model."""

    needs = ("recipe", "data")
    makes = ("recipe",)

    def check(self) -> None:
        if not 50 < self.percentile <= 100:
            raise UserError(f"refine.percentile is {self.percentile}. Give above 50, up to 100.")

    def run(self, run: Run, recipe: Recipe, data: Data) -> Artifacts:
        if data.calibration is None or data.scoring is None:
            return {"recipe": recipe}
        with threadpool_limits(1):  # How BLAS splits a sum among threads can change its last bits.
            judge = Judge(run, recipe, data.scoring)
            refined = recipe
            if self.wide_tensors:
                refined = judge.step(
                    "wide_variances", Noise.activations, refined, with_wide_variances
                )
                refined = judge.step("wide_outputs", Noise.outputs, refined, with_wide_outputs)
            refined = self.activations(run, judge, refined, data.calibration)
            refined = self.weights(run, judge, refined, data.calibration)
            refined = judge.step("all", Noise.both, recipe, lambda _: refined)
        known = set(recipe.model.main.activations)
        added = [op for op in refined.model.operators if op.outputs and op.outputs[0] not in known]
        run.record["refine"] = {
            "steps": judge.steps,
            "added_operators": len(added),
            "wide_layers": list(refined.widened),
        }
        if added:
            run.note(f"Equalization added {len(added)} 1x1 depthwise operators, named */gate.")
        if refined.widened:
            run.note(
                f"Refinement runs {len(refined.widened)} elementwise operator(s) wider than 8 "
                "bits; solver.levels=[8] forbids that."
            )
        return {"recipe": refined}

    def activations(self, run: Run, judge: Judge, recipe: Recipe, samples: Samples) -> Recipe:
        # Compensated rounding takes away most of the weights' noise later.
        noise = Noise.activations if self.rounding else Noise.both
        if self.fuse:
            recipe = judge.step("fuse", noise, recipe, fuse)
        if len(samples) < FEWEST_SAMPLES:
            return recipe
        if self.equalize:
            recipe = judge.step("equalize", noise, recipe, partial(self.equalized, run, samples))
        if self.ranges is not RangeRule.calibrated and recipe.scheme.default.dtype.bits == 8:
            recipe = judge.step("ranges", noise, recipe, partial(self.clipped, run, samples))
            if self.ranges is RangeRule.output:
                step = partial(with_logit_ranges, run, samples)
                recipe = judge.step("logit_ranges", Noise.outputs, recipe, step)
        return recipe

    def weights(self, run: Run, judge: Judge, recipe: Recipe, samples: Samples) -> Recipe:
        if not divisible(recipe.model.main):
            return recipe
        fits = Fits(run, recipe, samples, Method(self.rounding, self.bias_correction), self.seed)
        for name, rounding in (("bias_correction", False), ("rounding", True)):
            if getattr(self, name):
                fitter = Fitter(fits, rounding, self.bias_correction)
                recipe = judge.step(name, Noise.weights, recipe, partial(replace, fitter=fitter))
        return recipe

    def equalized(self, run: Run, samples: Samples, recipe: Recipe) -> Recipe:
        tensors = with_channels(recipe.model.main)
        if not tensors:
            return recipe
        measure = partial(measure_channels, recipe.model, samples, tensors)
        channels = by_tensor(tensors, run.memo(lambda: {"found": measure()}, "channels")["found"])
        if wanting := wanting_gates(recipe, channels) if self.gates else []:
            choose = partial(affordable_gates, recipe, wanting, samples)
            chosen = run.memo(lambda: {"found": choose()}, "gates")["found"]
            recipe, channels = with_gates(recipe, channels, list(compress(wanting, chosen)))
        return equalize(recipe, channels)

    def clipped(self, run: Run, samples: Samples, recipe: Recipe) -> Recipe:
        groups, left_out = groups_of(recipe, recipe.scheme.default), unsteered(recipe.model.main)
        groups = [g for g in groups if g.grid.dtype.bits == 8 and not g.fixed]
        groups = [g for g in groups if left_out.isdisjoint(g.tensors)]
        # A mask's range is set by its consumers, not by its values.
        limited = recipe.limits(recipe.scheme.default.dtype).spans
        groups = [g for g in groups if not any(_masks(recipe, t, limited[t]) for t in g.tensors)]
        if not groups:
            return recipe

        def choose() -> Arrays:
            found = self.spans(recipe, groups, samples)
            return {"spans": np.array([found[group] for group in groups])}

        spans = run.memo(choose, "ranges")["spans"].tolist()
        pairs = zip(groups, spans, strict=True)
        clipped = {tensor: (low, high) for g, (low, high) in pairs for tensor in g.tensors}
        return replace(recipe, ranges=replace(recipe.ranges, clipped=clipped))

    def spans(self, recipe: Recipe, groups: list[Group], samples: Samples) -> dict[Group, Range]:
        if self.ranges is RangeRule.output:
            return by_output(recipe.model, groups, samples)
        rules: dict[RangeRule, Callable[[Histogram], Range]] = {
            RangeRule.percentile: lambda histogram: histogram.percentile(self.percentile),
            RangeRule.mse: lambda histogram: histogram.best((1, 1)),
            RangeRule.kl: Histogram.least_divergent,
        }
        found = map(rules[self.ranges], histograms(recipe.model, samples, groups))
        return dict(zip(groups, found, strict=True))


def _masks(recipe: Recipe, tensor: Tensor, limited: Range) -> bool:
    low, high = recipe.ranges.observed[tensor]
    return tensor in recipe.ranges.unbounded or high - low > 20 * (limited[1] - limited[0])
