"""The input of a final SOFTMAX needs only the band in which two classes can compete.

That band runs from some way under the lowest winner to some way over the highest runner-up. A
winner that is clipped above it still wins by as much as the output can show.
"""

from dataclasses import replace

import numpy as np

from pipeline.analysis.proxy_outputs import final_softmax
from pipeline.config.tuning import TUNING
from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.graph import Array
from pipeline.plan.recipe import Recipe
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from pipeline.util.workers import each


def with_logit_ranges(run: Run, samples: Samples, recipe: Recipe) -> Recipe:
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

        def band(sample: list[Array]) -> list[tuple[float, float]]:
            tops = [np.partition(logits, -2)[..., -2:] for logits in session.run(sample)]
            return [(top[..., 1].min(), top[..., 0].max()) for top in tops]

        return {"bands": np.array(list(each(band, samples))).swapaxes(0, 1)}

    clipped = dict(recipe.ranges.clipped)
    for (tensor, beta), bands in zip(
        betas.items(), run.memo(measure, "logits")["bands"], strict=True
    ):
        low, high = recipe.ranges.observed[tensor]
        # Many classes that are clipped from below add up.
        below = TUNING.logit_gap + np.log(max(tensor.shape[-1] / 8, 1))
        low = max(low, float(bands[:, 0].min() - below / beta))
        high = min(high, float(bands[:, 1].max() + TUNING.logit_gap / beta))
        # The ends cross where no sample comes near a tie.
        clipped[tensor] = min(low, high), max(low, high)
    return replace(recipe, ranges=replace(recipe.ranges, clipped=clipped))
