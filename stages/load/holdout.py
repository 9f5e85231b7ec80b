"""Picks the samples to hold back.

After a SOFTMAX, nearly all the error comes from the few samples of which the model is unsure. A
plain draw of twenty often gets none of them, or several times their share. So a classifier's
samples are ordered by its confidence, and one is drawn from each stretch of that order.
"""

import random
from itertools import pairwise

import numpy as np

from pipeline.analysis.proxy_outputs import final_softmax
from pipeline.config import DataConfig
from pipeline.config.tuning import TUNING
from pipeline.engine.reference import Reference
from pipeline.errors import UserError
from pipeline.formats.samples import Samples
from pipeline.graph import Model
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from pipeline.util.workers import each

# More held-back samples than this add time, and little certainty.
MOST_HELD_BACK = 500
# Among this many, a plain draw is even enough.
_ENOUGH = 100
_COMPARED = 256


def check_split(config: DataConfig) -> None:
    if not 0 <= config.holdout < 1:
        raise UserError(f"data.holdout is {config.holdout}. Give a share from 0 to below 1.")
    if config.count is not None and config.count < 1:
        raise UserError(f"data.count is {config.count}. Give at least 1, or null for all.")


def held_count(samples: int, share: float) -> int:
    """How many of the samples to hold back."""
    splits = share and samples >= TUNING.fewest_samples
    return min(max(int(share * samples), 1), MOST_HELD_BACK) if splits else 0


def held_back(run: Run, model: Model, samples: Samples, count: int, seed: int) -> list[int]:
    """The positions of `count` of the samples."""
    graph, draw = model.main, random.Random(seed)
    scores = [i for i, output in enumerate(graph.outputs) if final_softmax(graph, output)]
    if not scores or count >= _ENOUGH:
        return sorted(draw.sample(range(len(samples)), count))

    def measure() -> Arrays:
        (reference := Reference(model, samples)).fill()

        def confidence(index: int) -> float:
            outputs = reference.outputs(index)
            return sum(float(outputs[i].max(-1).mean()) for i in scores)

        return {"order": np.argsort(list(each(confidence, range(len(samples)))), kind="stable")}

    order = run.memo(measure, "confidence")["order"].tolist()
    edges = (step * len(order) // count for step in range(count + 1))
    return sorted(draw.choice(order[start:stop]) for start, stop in pairwise(edges))


def without_copies(samples: Samples) -> Samples:
    """The first of each set of equal samples. A copy among the held-back ones proves nothing."""

    def firsts(some: Samples) -> list[int]:
        prints = each(lambda sample: hash(tuple(x.tobytes() for x in sample)), some)
        return sorted({value: at for at, value in reversed([*enumerate(prints)])}.values())

    # A large set is read whole only if a part of it has copies.
    few = samples.spread(_COMPARED)
    return samples if len(firsts(few)) == len(few) else samples.picked(firsts(samples))
