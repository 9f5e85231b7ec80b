"""What each group of tied tensors, and each operator's constants, add to the outputs' noise."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import or_

import numpy as np

from pipeline.cache import Arrays
from pipeline.engine.probe import Change, Probe
from pipeline.engine.steering import steering, unsteered
from pipeline.formats.samples import Samples
from pipeline.graph import Array, DType, Grid, Model, Operator, Tensor
from pipeline.graph.parts import output_parts
from pipeline.plan.arithmetic import activation_grid, round_onto
from pipeline.plan.groups import groups_of
from pipeline.plan.levels import at_level, level_of
from pipeline.plan.plan import Plan
from pipeline.plan.recipe import Recipe
from pipeline.plan.weights import stored
from pipeline.targets import FLOAT, Precision
from stages.solve.search import Search

# What the probes may take; see Probe.work. Past twice that, neighbours are measured together.
WORK = 3e11
_FEWEST_SAMPLES = 3
# Eight more bits, less the one that goes to headroom.
_WIDE_NOISE = 4.0**-7
# The layers of branches and loops are measured in at most this many runs of the whole model.
_MOST_INNER_RUNS = 16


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
    ends: Mapping[int, float]
    """The share of its noise that ends at each level."""


_ROUNDING = {16: 1.0, 32: _WIDE_NOISE}


def measure_sources(search: Search, levels: Sequence[int]) -> list[Source]:
    def measure() -> Arrays:
        found = [*_entry_sources(search, levels), *_inner_sources(search)]
        rows = [vars(source) | {"noise": source.noise.tolist()} for source in found]
        return {"json": np.frombuffer(json.dumps(rows).encode(), np.uint8)}

    kept = search.run.memo(measure, "sources", 4 in levels, shared=True)["json"]
    return [Source(**row | {"noise": np.array(row["noise"])}) for row in json.loads(kept.tobytes())]


def _entry_sources(search: Search, levels: Sequence[int]) -> list[Source]:
    trials = [*_activation_trials(search.recipe), *_constant_trials(search.recipe, levels)]
    noises = _noises(search, [trial.change for trial in trials], search.bench.scorer.samples)
    pairs = list(zip(trials, noises, strict=True))
    at_8_bits = {t.operators[0]: n for t, n in pairs if t.change.inputs and 8 not in t.ends}
    sources = []
    for trial, noise in pairs:
        first, is_weights = trial.operators[0], bool(trial.change.inputs)
        layers = tuple(dict.fromkeys(op.layer for op in trial.operators))
        added = np.maximum(noise - at_8_bits.get(first, 0), 0) if 8 in trial.ends else noise
        sources += [
            Source(layers, until, added * share, first.layer, is_weights)
            for until, share in trial.ends.items()
        ]
    return sources


def _inner_sources(search: Search) -> list[Source]:
    """No probe reaches into a branch or a loop, so its layers go narrow in a model that is not."""
    model, bench = search.recipe.model, search.bench
    inner = {op.layer for op in set(model.operators) - set(model.main.operators)}
    layers = [layer for layer in search.free if layer in inner]
    top = search.levels[max(search.levels)]
    size, sources = -(-len(layers) // _MOST_INNER_RUNS), []
    for start in range(0, len(layers), size or 1):
        batch = layers[start : start + size]
        wanted = dict.fromkeys(search.free, top) | dict.fromkeys(batch, search.narrow)
        score = bench.score(search.choice(wanted))
        added = np.maximum((score.noise - bench.widest.noise).sum(0), 0)
        noise = added / (score.signal.sum(0) + 1e-30) / len(batch)
        # Its weights are part of this, and may keep 8 bits up to the top level.
        ends = {level_of(search.wide), level_of(top)}
        sources += [
            Source((layer,), until, noise / len(ends), layer, is_weights=False)
            for layer in batch
            for until in sorted(ends)
        ]
    return sources


def _precision(recipe: Recipe, level: int) -> Precision:
    return at_level(level, recipe.scheme.default, recipe.scheme.target)


def _table(recipe: Recipe, op: Operator) -> Tensor | None:
    """The constant that an operator looks values up in."""
    rule = recipe.scheme.target.rule(op)
    table = op.input(rule.table) if rule else None
    return table if table and table.is_constant and table.is_float else None


def _activation_trials(recipe: Recipe) -> list[_Trial]:
    graph, scheme, narrow = recipe.model.main, recipe.scheme, _precision(recipe, 8)
    borders = zip(
        (*graph.inputs, *graph.outputs), (*scheme.input_types, *scheme.output_types), strict=True
    )
    stuck = {tensor for tensor, dtype in borders if dtype.bits == 8}
    trials = []
    for group in groups_of(recipe, narrow):
        makers = [graph.producer[t] for t in group.tensors if t in graph.producer]
        readers = [op for t in group.tensors for op in graph.consumers[t]]
        grid = group.grid
        if makers and _table(recipe, makers[0]) and grid.dtype is narrow.dtype:
            # This is the table's grid, whose noise is the table's. A reader would have its own.
            span = recipe.limits(grid.dtype).spans[makers[0].outputs[0]]
            grid = activation_grid(span, grid.dtype, relative=scheme.guarded)
        # Where 16 bits clip at the same ends, only the rounding can be saved.
        grid = grid if scheme.guarded else Grid.of(DType.int32, grid.scale)
        operators = [op for op in (*makers, *readers) if recipe.nearest(op, narrow) is not FLOAT]
        if operators and grid.dtype is not DType.int16 and stuck.isdisjoint(group.tensors):
            trials.append(_Trial(Change(dict.fromkeys(group.tensors, grid)), operators, _ROUNDING))
    return trials


def _constant_trials(recipe: Recipe, levels: Sequence[int]) -> list[_Trial]:
    plan_at = cache(lambda level: recipe.uniform_plan(_precision(recipe, level)))
    wide_weights = recipe.scheme.target.weights.get(DType.int16)
    trials = []
    for op in recipe.model.main.operators:
        if op not in plan_at(8).rules:
            continue
        # By the level that rounds the constants, where their noise ends.
        ends = {8: {32: 1.0} if op.macs and wide_weights is DType.int8 else _ROUNDING}
        if _table(recipe, op):
            # A table keeps 8 bits. A wide lookup that gives floats has a scale for each row.
            by_row = wide_weights and op in plan_at(16).rules and not plan_at(16).outputs(op)
            ends = {8: {16: 1.0}, 16: {32: 1.0}} if by_row else {8: {32: 1.0}}
        if 4 in levels and op.macs and plan_at(4).precisions[op].weights is DType.int4:
            ends[4] = {8: 1.0}
        for level, shares in ends.items():
            if inputs := _rounded_constants(plan_at(level), op):
                trials.append(_Trial(Change(inputs={op: inputs}), [op], shares))
    return trials


def _rounded_constants(plan: Plan, op: Operator) -> dict[int, Tensor]:
    inputs: dict[int, Tensor] = plan.fits[op].inputs(op) if op in plan.fits else {}
    for index, value in enumerate(plan.uses[op]):
        if value and value.grid and value.real is not None:
            integers = round_onto(value.real, value.grid)
            if not np.allclose(value.grid.real(integers), value.real, rtol=1e-4, atol=0):
                inputs[index] = stored(value.tensor, integers, value.grid)
    return inputs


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
