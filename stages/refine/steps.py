"""The refine stage: each step stays only if it does not raise the error on held-back samples."""

from dataclasses import dataclass, replace
from functools import partial

from threadpoolctl import threadpool_limits

from pipeline.config import RangeRule, RefineConfig
from pipeline.errors import UserError, some
from pipeline.formats.samples import Data, Samples
from pipeline.graph.liveness import divisible
from pipeline.plan.recipe import Recipe
from pipeline.run import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Granularity
from stages.refine.equalize import with_even_channels
from stages.refine.fits import Fits, Fitter
from stages.refine.fitting import Method, layers_of
from stages.refine.fusion import fuse
from stages.refine.judge import Judge, Noise
from stages.refine.logits import with_logit_ranges
from stages.refine.ranges import with_ranges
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
        if data.calibration is None or data.scoring is None or _needs_its_pins(run, recipe):
            return {"recipe": recipe}
        with threadpool_limits(1):  # How BLAS splits a sum among threads can change its last bits.
            judge = Judge(run, recipe, data.scoring)
            refined = self._operators(judge, recipe)
            refined = self._activations(run, judge, refined, data.calibration)
            refined = self._weights(run, judge, refined, data.calibration)
            refined = judge.step("all", Noise.both, recipe, lambda _: refined)
        _report(run, judge, recipe, refined)
        return {"recipe": refined}

    @property
    def _noise(self) -> Noise:
        """What remains in the end: compensated rounding takes away most of the weights' noise."""
        return Noise.activations if self.rounding else Noise.both

    def _operators(self, judge: Judge, recipe: Recipe) -> Recipe:
        if self.wide_tensors:
            step = partial(judge.step, costly=True)
            recipe = step("wide_variances", Noise.activations, recipe, with_wide_variances)
            recipe = step("wide_outputs", Noise.outputs, recipe, with_wide_outputs)
        return judge.step("fuse", self._noise, recipe, fuse) if self.fuse else recipe

    def _activations(self, run: Run, judge: Judge, recipe: Recipe, samples: Samples) -> Recipe:
        if len(samples) < FEWEST_SAMPLES:
            return recipe
        default = recipe.scheme.default
        if self.equalize:
            recipe = self._equalized(run, judge, recipe, samples)
        if self.ranges is not RangeRule.calibrated and default.dtype.bits == 8:
            step = partial(with_ranges, run, samples, self)
            recipe = judge.step("ranges", self._noise, recipe, step)
            if self.ranges is RangeRule.output:
                step = partial(with_logit_ranges, run, samples)
                recipe = judge.step("logit_ranges", Noise.outputs, recipe, step)
        return recipe

    def _equalized(self, run: Run, judge: Judge, recipe: Recipe, samples: Samples) -> Recipe:
        step = partial(with_even_channels, run, samples, gates=self.gates)
        if recipe.scheme.default.granularity is Granularity.channel:
            return judge.step("equalize", self._noise, recipe, step, costly=True)

        # Where a layer has one scale, equalization changes how well its weights can be rounded.
        def fitted(recipe: Recipe, label: str) -> Recipe:
            fits = self._fits(run, recipe, samples, label)
            fitter = Fitter(fits, self.rounding, self.bias_correction) if fits else None
            return replace(recipe, fitter=fitter)

        return judge.step("equalize", Noise.both, recipe, step, costly=True, finish=fitted)

    def _fits(self, run: Run, recipe: Recipe, samples: Samples, label: str) -> Fits | None:
        method = Method(self.rounding, self.bias_correction)
        if not layers_of(recipe.model) or not divisible(recipe.model.main):
            return None
        return Fits(run, recipe, samples, method, self.seed, label)

    def _weights(self, run: Run, judge: Judge, recipe: Recipe, samples: Samples) -> Recipe:
        fits = self._fits(run, recipe, samples, "final")
        for name, rounding in (("bias_correction", False), ("rounding", True)):
            if fits and getattr(self, name):
                fitter = Fitter(fits, rounding, self.bias_correction)
                recipe = judge.step(name, Noise.weights, recipe, partial(replace, fitter=fitter))
        return recipe


def _needs_its_pins(run: Run, recipe: Recipe) -> bool:
    """Whether the model can only be quantized with the layer settings, which the steps ignore."""
    try:
        if recipe.scheme.pins:
            recipe.uniform_plan(recipe.scheme.default)
    except UserError as error:
        run.note(f"Refinement was left out. It works without the layer settings, and then: {error}")
        return True
    return False


def _report(run: Run, judge: Judge, before: Recipe, after: Recipe) -> None:
    known = set(before.model.activations)
    added = sum(tensor not in known for tensor in after.model.activations)
    wide = list(dict.fromkeys(x.layer for x in after.model.operators if x.layer in after.widened))
    run.record["refine"] = {"steps": judge.steps, "added_operators": added, "wide_layers": wide}
    if added:
        run.note(
            f"Equalization added {added} 1x1 depthwise operator(s), named */gate; "
            "refine.gates=false forbids that."
        )
    if kinds := dict.fromkeys(op.code for op in after.model.operators if op.layer in wide):
        run.note(
            f"Refinement runs {len(wide)} small operator(s) wider than 8 bits ({some(kinds)}); "
            "solver.levels=[8] forbids that."
        )
