"""Gives the 8-bit activations the ranges that `refine.ranges` chooses."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pipeline.analysis.proxy_outputs import behind_proxies, final_softmax
from pipeline.config import RangeRule, RefineConfig
from pipeline.config.tuning import TUNING
from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Model, Range
from pipeline.plan.groups import Group, groups_of
from pipeline.plan.recipe import Recipe
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from stages.refine.clipping import by_output
from stages.refine.histograms import Histogram, counted_samples, histograms


def with_ranges(run: Run, samples: Samples, config: RefineConfig, recipe: Recipe) -> Recipe:
    groups = _free_groups(recipe)
    if not groups:
        return recipe

    def choose() -> Arrays:
        spans = _spans(recipe.model, groups, samples, config)
        return {"spans": np.array([spans[group] for group in groups])}

    pairs = zip(groups, run.memo(choose, "ranges")["spans"].tolist(), strict=True)
    clipped = {tensor: (low, high) for group, (low, high) in pairs for tensor in group.tensors}
    return replace(recipe, ranges=replace(recipe.ranges, clipped=clipped))


def _free_groups(recipe: Recipe) -> list[Group]:
    """List the 8-bit groups whose range is free: not fixed by a kernel, nor logits or masks."""
    ranges, left_out = recipe.ranges, behind_proxies(recipe.model.main)
    left_out.update(ranges.unbounded)
    for tensor, (low, high) in recipe.clamped(recipe.scheme.default.activations).spans.items():
        least, most = ranges.observed[tensor]
        if most - least > TUNING.mask_ratio * (high - low):
            left_out.add(tensor)
    return [
        group
        for group in groups_of(recipe, recipe.scheme.default)
        if group.grid.dtype.bits == 8 and not group.fixed and left_out.isdisjoint(group.tensors)
    ]


def _spans(
    model: Model, groups: list[Group], samples: Samples, config: RefineConfig
) -> dict[Group, Range]:
    if config.ranges is RangeRule.output:
        return by_output(model, groups, samples)
    rules: dict[RangeRule, Callable[[Histogram], Range]] = {
        RangeRule.percentile: lambda histogram: histogram.percentile(config.percentile),
        RangeRule.mse: lambda histogram: histogram.best((1, 1)),
        RangeRule.kl: Histogram.least_divergent,
    }
    spans = map(rules[config.ranges], histograms(model, groups, counted_samples(model, samples))[0])
    return dict(zip(groups, spans, strict=True))


def with_logit_ranges(run: Run, samples: Samples, recipe: Recipe) -> Recipe:
    """Clip the input of a final SOFTMAX to the band in which two classes can compete.

    That band runs from some way under the lowest winner to some way over the highest runner-up. A
    winner that is clipped above it still wins by as much as the output can show.
    """
    graph, default = recipe.model.main, recipe.scheme.default
    betas = {
        op.operands[0]: op.option("beta", 0)
        for op in (final_softmax(graph, output) for output in graph.outputs)
        if op and graph.sole_consumer(op.operands[0]) and op.operands[0].shape[-1] > 1
        if op.operands[0].size and (op.operands[0].shape_signature or (1,))[-1] > 0
        if op.option("beta", 0) > 0 and op.operands[0] not in recipe.ranges.unbounded
    }
    if not betas or default.activations.bits > 8:
        return recipe

    def measure() -> Arrays:
        session = Session.simulating(recipe.model, replace(graph, outputs=tuple(betas)))

        def band(_: int, made: list[Array]) -> list[tuple[float, float]]:
            tops = [np.partition(logits, -2)[..., -2:] for logits in made]
            return [(top[..., 1].min(), top[..., 0].max()) for top in tops]

        return {"bands": np.array(list(session.run_all(samples, band))).swapaxes(0, 1)}

    clipped = dict(recipe.ranges.clipped)
    measured = run.memo(measure, "logits")["bands"]
    for (tensor, beta), bands in zip(betas.items(), measured, strict=True):
        low, high = recipe.ranges.observed[tensor]
        # Many classes that are clipped from below add up.
        gap = TUNING.logit_gap * max(TUNING.logit_samples / len(samples), 1)
        below = gap + np.log(max(tensor.shape[-1] / 8, 1))
        low = max(low, float(bands[:, 0].min() - below / beta))
        high = min(high, float(bands[:, 1].max() + gap / beta))
        # The ends cross where no sample comes near a tie.
        clipped[tensor] = min(low, high), max(low, high)
    return replace(recipe, ranges=replace(recipe.ranges, clipped=clipped))
