"""What each group of tied tensors, and each operator's constants, add to the outputs' noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from pipeline.cache import Arrays
from pipeline.engine.probe import Change, Probe
from pipeline.engine.steering import steering, unsteered
from pipeline.formats.samples import Samples
from pipeline.graph import Array, DType, Grid, Model, Operator, Tensor
from pipeline.graph.parts import output_parts
from pipeline.plan.arithmetic import round_onto
from pipeline.plan.groups import groups_of
from pipeline.plan.weights import stored
from pipeline.targets import FLOAT
from stages.solve.search import Search

# What the probes may take; see Probe.work. Past twice that, neighbours are measured together.
WORK = 3e11
_FEWEST_SAMPLES = 3
# Eight more bits, less the one that goes to headroom.
_WIDE_NOISE = 4.0**-7


@dataclass(frozen=True)
class Source:
    """Noise that stays unless all of `layers` reach the level `until`."""

    layers: tuple[str, ...]
    until: int
    noise: Array
    """For each part of the outputs, over its signal."""
    owner: str
    is_weights: bool


@dataclass(frozen=True)
class _Trial:
    change: Change
    operators: Sequence[Operator]
    level: int
    """The level at which the change rounds."""


def measure_sources(search: Search, levels: Sequence[int]) -> list[Source]:
    recipe = search.recipe
    trials = [*_activation_trials(search), *_constant_trials(search, levels)]
    samples = search.bench.scorer.samples

    def measure() -> Arrays:
        return {"noises": _noises(search, [trial.change for trial in trials], samples)}

    noises = search.run.memo(measure, "sources", list(levels), shared=True)["noises"]
    rounded = {
        t.operators[0]: n
        for t, n in zip(trials, noises, strict=True)
        if t.level == 8 and t.change.inputs
    }
    sources = []
    for trial, noise in zip(trials, noises, strict=True):
        first, is_weights = trial.operators[0], bool(trial.change.inputs)
        layers = tuple(dict.fromkeys(op.layer for op in trial.operators))
        if trial.level == 4:
            ends = {8: np.maximum(noise - rounded.get(first, 0), 0)}
        elif (
            is_weights
            and first.macs
            and recipe.scheme.target.weights.get(DType.int16) is DType.int8
        ):
            ends = {32: noise}
        else:
            ends = {16: noise, 32: noise * _WIDE_NOISE}
        sources += [Source(layers, until, x, first.layer, is_weights) for until, x in ends.items()]
    return sources


def _activation_trials(search: Search) -> list[_Trial]:
    recipe, graph = search.recipe, search.recipe.model.main
    narrow = search.levels.get(8) or search.narrow
    borders = zip(
        (*graph.inputs, *graph.outputs),
        (*recipe.scheme.input_types, *recipe.scheme.output_types),
        strict=True,
    )
    stuck = {tensor for tensor, dtype in borders if dtype.bits == 8}
    trials = []
    for group in groups_of(recipe, narrow):
        makers = [graph.producer[t] for t in group.tensors if t in graph.producer]
        readers = [op for t in group.tensors for op in graph.consumers[t]]
        # Where 16 bits clip at the same ends, only the rounding can be saved.
        grid = group.grid if recipe.scheme.guarded else Grid.of(DType.int32, group.grid.scale)
        operators = [op for op in (*makers, *readers) if recipe.nearest(op, narrow) is not FLOAT]
        if operators and grid.dtype is not DType.int16 and stuck.isdisjoint(group.tensors):
            trials.append(_Trial(Change(dict.fromkeys(group.tensors, grid)), operators, 8))
    return trials


def _constant_trials(search: Search, levels: Sequence[int]) -> list[_Trial]:
    recipe, trials = search.recipe, []
    for level in (level for level in levels if level <= 8):
        plan = recipe.uniform_plan(search.levels[level])
        for op in recipe.model.main.operators:
            if op not in plan.rules or (level == 4 and plan.precisions[op].weights.bits != 4):
                continue
            inputs: dict[int, Tensor] = plan.fits[op].inputs(op) if op in plan.fits else {}
            for index, value in enumerate(plan.uses[op]):
                # A lookup table keeps 8 bits at any level.
                if (
                    value
                    and value.grid
                    and value.real is not None
                    and index != plan.rules[op].table
                ):
                    integers = round_onto(value.real, value.grid)
                    if not np.allclose(value.grid.real(integers), value.real, rtol=1e-4, atol=0):
                        inputs[index] = stored(value.tensor, integers, value.grid)
            if inputs:
                trials.append(_Trial(Change(inputs={op: inputs}), [op], level))
    return trials


def _noises(search: Search, changes: list[Change], samples: Samples) -> Array:
    """In the steering outputs, scaled so that all together are the narrow model's real noise."""
    model, last = search.recipe.model, unsteered(search.recipe.model.main)
    direct = np.array([not last.isdisjoint(change.rounding) for change in changes], bool)
    parts = output_parts(model.main)
    found = np.zeros((len(changes), len(parts)))
    steered = steering(model)
    by_part = _probed(steered, [c for c, d in zip(changes, direct, strict=True) if not d], samples)
    found[~direct] = by_part
    if last:
        found[direct] = _probed(
            model, [c for c, d in zip(changes, direct, strict=True) if d], samples
        )
        score = search.bench.narrow
        real = score.noise.sum(0) / (score.signal.sum(0) + 1e-30)
        rest = np.maximum(real - found[direct].sum(0), real / 4)
        found[~direct] *= rest / (found[~direct].sum(0) + 1e-300)
    return found


def _probed(model: Model, changes: list[Change], samples: Samples) -> Array:
    probe = Probe(model)
    if not changes:
        return np.zeros((0, len(probe.parts)))
    size = int(probe.work(changes, _FEWEST_SAMPLES) // (4 * WORK)) + 1
    batches = [changes[at : at + size] for at in range(0, len(changes), size)]
    joined = [reduce(or_, batch) for batch in batches]
    probe.load(samples.spread(probe.affordable(joined, WORK, _FEWEST_SAMPLES)))
    sizes = np.array(list(map(len, batches)))
    return np.repeat(probe.noises(joined, "sensitivity") / sizes[:, None], sizes, axis=0)
