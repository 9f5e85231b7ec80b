"""The refine stage: each step stays only if it does not raise the error on held-back samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from threadpoolctl import threadpool_limits

from pipeline.analysis.liveness import divisible
from pipeline.analysis.weights import is_gate
from pipeline.config import RangeRule, RefineConfig
from pipeline.config.tuning import TUNING
from pipeline.errors import UserError, some
from pipeline.formats.samples import Data, Samples
from pipeline.graph import Granularity
from pipeline.plan.recipe import Recipe, Rounding
from pipeline.rewrite.base import rewritten
from pipeline.rewrite.fusion import fuse_activations, global_pools_to_means
from pipeline.rounding.calibrated import Calibrated, weighted_operators
from pipeline.rounding.recipes import calibrated, with_calibrated_weights, with_results
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from pipeline.util.workers import beside
from stages.refine.acceptance import Acceptance, Noise
from stages.refine.equalize import with_even_channels
from stages.refine.range_rules import with_logit_ranges, with_ranges
from stages.refine.streams import with_wide_streams
from stages.refine.widening import with_wide_outputs, with_wide_pools, with_wide_variances


@dataclass
class Refine(RefineConfig, Stage):
    """Refines a recipe without the layer settings, so a solver's result can be fed back."""

    needs = ("recipe", "data")
    makes = ("recipe",)
    borrows = unkeyed = ("solver._target_",)

    def check(self) -> None:
        if not 50 < self.percentile <= 100:
            raise UserError(f"refine.percentile is {self.percentile}. Give above 50, up to 100.")

    def run(self, run: Run, recipe: Recipe, data: Data) -> Artifacts:
        if (
            not (data.calibration and data.scoring)
            or recipe.trained
            or _needs_its_pins(run, recipe)
        ):
            return {"recipe": recipe}
        if self.gates is None and self._gates_cost_time(recipe):
            run.depends_on("no gates")
            recipe = replace(recipe, scheme=replace(recipe.scheme, gates=False))
        with threadpool_limits(1):  # How BLAS splits a sum among threads can change its last bits.
            acceptance = Acceptance(run, recipe, data.scoring)
            refined = self._refined(acceptance, recipe, data.calibration)
        _report(run, acceptance, recipe, refined)
        pinned, samples = refined.pins.values(), data.calibration
        refined = with_calibrated_weights(run.memo, refined, samples, pinned)
        return {"recipe": replace(refined, refined=True)}

    def _refined(self, acceptance: Acceptance, recipe: Recipe, samples: Samples) -> Recipe:
        mode, refined = recipe.scheme.default, recipe
        measurable = mode.is_integer and len(samples) >= TUNING.min_range_samples
        if mode.is_integer:
            refined = self._operators(acceptance, refined, samples)
        if measurable and self.equalize:
            refined = self._equalized(acceptance, refined, samples)
        rounds = partial(self._calibrated, acceptance.run, samples)
        # Only 4-bit weights under integer activations are fitted to the ranges.
        waits = measurable and mode.weights.bits == 4
        early: Callable[[], list[Calibrated]] = list if waits else partial(rounds, refined)
        with beside(early) as results:
            if measurable:
                refined = self._ranges(acceptance, refined, samples)
            weights_only = refined is recipe
            refined = self._weights(acceptance, refined, rounds(refined) if waits else results())
        # The noise of the activations would only blur a verdict that the weights' steps have given.
        return refined if weights_only else acceptance.step("all", Noise.both, recipe, refined)

    def _gates_cost_time(self, recipe: Recipe) -> bool:
        """Whether a search for speed follows, whose float islands are faster than gates."""
        searched = self.borrowed["solver._target_"].endswith(".Sensitivity")
        gated = any(op.code in ("HARD_SWISH", "LOGISTIC", "MUL") for op in recipe.model.operators)
        return searched and gated and recipe.scheme.target.for_speed

    @property
    def _noise(self) -> Noise:
        """The noise by which steps are scored. Compensated rounding removes most weight noise."""
        return Noise.activations if self.rounding else Noise.both

    def _operators(self, acceptance: Acceptance, recipe: Recipe, samples: Samples) -> Recipe:
        if self.wide_tensors:
            step = partial(acceptance.step, costly=True)
            recipe = step("wide_variances", Noise.activations, recipe, with_wide_variances(recipe))
            if self.equalize and len(samples) >= TUNING.min_range_samples:
                streams = with_wide_streams(acceptance.run, samples, recipe)
                recipe = step("wide_streams", Noise.activations, recipe, streams)
            recipe = step("wide_pools", Noise.activations, recipe, with_wide_pools(recipe))
            recipe = step("wide_outputs", Noise.outputs, recipe, with_wide_outputs(recipe))
        return acceptance.step("fuse", self._noise, recipe, _fused(recipe)) if self.fuse else recipe

    def _ranges(self, acceptance: Acceptance, recipe: Recipe, samples: Samples) -> Recipe:
        run, default = acceptance.run, recipe.scheme.default
        if self.ranges is not RangeRule.calibrated and default.activations.bits == 8:
            clipped = with_ranges(run, samples, self, recipe)
            recipe = acceptance.step("ranges", self._noise, recipe, clipped)
            if self.ranges is RangeRule.output:
                clipped = with_logit_ranges(run, samples, recipe)
                recipe = acceptance.step("logit_ranges", Noise.outputs, recipe, clipped)
        return recipe

    def _equalized(self, acceptance: Acceptance, recipe: Recipe, samples: Samples) -> Recipe:
        gates = recipe.scheme.gates if self.gates is None else self.gates
        even = with_even_channels(acceptance.run, samples, recipe, gates=gates)
        if recipe.scheme.default.granularity is Granularity.channel:
            return acceptance.step("equalize", self._noise, recipe, even, costly=True)

        # Where weights have one scale, equalization changes how well they can be rounded.
        def rounded(recipe: Recipe, label: str) -> Recipe:
            def memo(compute: Callable[[], Arrays], *parts: object) -> Arrays:
                return acceptance.run.memo(compute, label, *parts)

            modes = [recipe.scheme.default] if _has_weights_to_round(recipe) else []
            recipe = replace(recipe, rounding=self._method)
            return with_calibrated_weights(memo, recipe, samples, modes)

        return acceptance.step("equalize", Noise.both, recipe, even, costly=True, finish=rounded)

    @property
    def _method(self) -> Rounding:
        return Rounding(self.rounding, self.bias_correction, self.seed)

    def _calibrated(self, run: Run, samples: Samples, recipe: Recipe) -> list[Calibrated]:
        mode = recipe.scheme.default
        wanted = (self.rounding or self.bias_correction) and mode.weights.bits <= 8
        if not wanted or not _has_weights_to_round(recipe):
            return []
        return calibrated(run.memo, replace(recipe, rounding=self._method), samples, mode)

    def _weights(self, acceptance: Acceptance, recipe: Recipe, results: list[Calibrated]) -> Recipe:
        if not _has_weights_to_round(recipe):
            return recipe
        plain, mode = recipe, recipe.scheme.default
        for name, compensate in (("bias_correction", False), ("rounding", True)):
            if getattr(self, name):
                method = replace(self._method, compensate=compensate)
                after = with_results(replace(plain, rounding=method), mode, results)
                recipe = acceptance.step(name, Noise.weights, recipe, after)
        return recipe


def _fused(recipe: Recipe) -> Recipe:
    kernels, narrow = recipe.scheme.target.kernels, recipe.scheme.target.levels[8]
    pool, mean = (kernels.get(code, {}).get(narrow) for code in ("AVERAGE_POOL_2D", "MEAN"))
    swaps = pool and pool.strict and mean and not recipe.scheme.target.keeps_pools
    pools = [global_pools_to_means] if swaps else []
    model = rewritten(recipe.model, fuse_activations, *pools)
    return recipe if model is recipe.model else replace(recipe, model=model)


def _has_weights_to_round(recipe: Recipe) -> bool:
    return bool(weighted_operators(recipe.model)) and divisible(recipe.model.main)


def _needs_its_pins(run: Run, recipe: Recipe) -> bool:
    """Whether the model can only be quantized with the layer settings, which the steps ignore."""
    try:
        if recipe.scheme.pins:
            recipe.uniform_plan(recipe.scheme.default)
    except UserError as error:
        run.note(f"Refinement was left out. It works without the layer settings, and then: {error}")
        return True
    return False


def _report(run: Run, acceptance: Acceptance, before: Recipe, after: Recipe) -> None:
    known = set(before.model.activations)
    added = sum(is_gate(op) and op.outputs[0] not in known for op in after.model.operators)
    wide = list(dict.fromkeys(x.layer for x in after.model.operators if x.layer in after.widened))
    run.record["refine"] = {
        "steps": acceptance.steps,
        "added_operators": added,
        "wide_layers": wide,
    }
    if added:
        run.note(
            f"Equalization added {added} 1x1 depthwise operator(s), named */gate; "
            "refine.gates=false forbids that."
        )
    if kinds := dict.fromkeys(op.code for op in after.model.operators if op.layer in wide):
        run.note(
            f"Refinement runs {len(wide)} light operator(s) wider than 8 bits ({some(kinds)}); "
            "solver.levels=[8] forbids that."
        )
