"""Gives the 8-bit activations the ranges that `refine.ranges` chooses."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pipeline.analysis.proxy_outputs import behind_proxies
from pipeline.config import RangeRule, RefineConfig
from pipeline.config.tuning import TUNING
from pipeline.formats.samples import Samples
from pipeline.graph import Model, Range
from pipeline.plan.groups import Group, groups_of
from pipeline.plan.recipe import Recipe
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from stages.refine.clipping import by_output
from stages.refine.histograms import Histogram, histograms


def with_ranges(run: Run, samples: Samples, config: RefineConfig, recipe: Recipe) -> Recipe:
    groups = _free_groups(recipe)
    if not groups:
        return recipe

    def choose() -> Arrays:
        found = _spans(recipe.model, groups, samples, config)
        return {"spans": np.array([found[group] for group in groups])}

    pairs = zip(groups, run.memo(choose, "ranges")["spans"].tolist(), strict=True)
    clipped = {tensor: (low, high) for group, (low, high) in pairs for tensor in group.tensors}
    return replace(recipe, ranges=replace(recipe.ranges, clipped=clipped))


def _free_groups(recipe: Recipe) -> list[Group]:
    """Not those whose range an operator dictates, nor logits and masks, whose readers set it."""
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
    kernels: dict[RangeRule, Callable[[Histogram], Range]] = {
        RangeRule.percentile: lambda histogram: histogram.percentile(config.percentile),
        RangeRule.mse: lambda histogram: histogram.best((1, 1)),
        RangeRule.kl: Histogram.least_divergent,
    }
    found = map(kernels[config.ranges], histograms(model, samples, groups))
    return dict(zip(groups, found, strict=True))
