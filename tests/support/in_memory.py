"""Quantizes a model in memory, for tests that do so hundreds of times."""

import numpy as np

from pipeline.config import Propagation, QuantizeConfig
from pipeline.engine.extremes import extremes
from pipeline.engine.score import Scorer
from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.plan.calibration import ranges_from
from pipeline.plan.recipe import Recipe
from pipeline.plan.scheme import Scheme
from pipeline.rewrite.empty_rows import without_empty_rows
from pipeline.targets.auto import target_for
from pipeline.targets.verify import verify


def samples_of(arrays):
    """From one array for each input, sample axis first."""
    arrays = list(arrays.values())
    return Samples(lambda i: [np.asarray(values[i]) for values in arrays], range(len(arrays[0])))


def recipe_of(model, samples, target, levels=None, **keys):
    """`keys` are those of the `quantize` group, and `levels` is `solver.levels`."""
    ranges = ranges_from(extremes(without_empty_rows(model), samples))
    scheme = Scheme.of(QuantizeConfig(**keys), model, target, levels)
    return Recipe(model, scheme, ranges, Propagation.full)


def quantized(model, samples, target, layers=None, **keys):
    recipe = recipe_of(model, samples, target, **keys)
    result = recipe.build(layers or {})
    verify(result.operators, recipe.scheme.target)
    return result


def runtimes(model):
    """Everything that the file must be right on."""
    found = {"simulation": Session.simulating(model)}
    if model.format.value == ".tflite":
        found |= {"built-in": Session(model, delegate=False), "XNNPACK": Session(model)}
    return found


def worst_sqnr(model, result, samples):
    """Over the parts of the outputs, and over the runtimes."""
    scorer = Scorer(model, samples)
    return min(scorer.score(session).worst_sqnr_db for session in runtimes(result).values())


def deployed(model):
    """On the runtime that goes with the model's format."""
    return target_for(model.format).runtime.load(model)
