"""Measures what each rounding adds to the noise in the model's outputs."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress

import numpy as np

from pipeline.analysis.proxy_outputs import behind_proxies, with_proxy_outputs
from pipeline.config.tuning import TUNING
from pipeline.engine.probe import Change, Probe
from pipeline.formats.samples import Samples
from pipeline.graph import FLOAT, Array, DType, Grid, Mode, Operator, Tensor, constant
from pipeline.graph.arithmetic import activation_grid, round_onto
from pipeline.graph.mode import Compute
from pipeline.plan.cycles import Cycles
from pipeline.plan.fill import working_type
from pipeline.plan.groups import groups_of
from pipeline.plan.plan import Plan
from pipeline.plan.recipe import Recipe
from pipeline.run.cache import Arrays
from stages.solve.search import Search

# 16 bits leave this share of the 8-bit noise power: eight more bits, less one for headroom.
_WIDE_NOISE = 4.0**-7


@dataclass(frozen=True)
class NoiseTerm:
    """The noise of one rounding. It is there if any of `layers` runs in one of `modes`."""

    layers: Sequence[str]
    modes: Sequence[str]
    """The modes, as `str` spells them."""
    noise: Array
    """For each part of the outputs, the squared error over the squared float values."""
    is_weights: bool


@dataclass(frozen=True)
class _Trial:
    """One rounding to measure, and the shares of its noise that occur in some modes."""

    change: Change
    operators: Sequence[Operator]
    shares: Sequence[tuple[Iterable[Mode], float]]


def measure_noise(search: Search, modes: Sequence[Mode]) -> list[NoiseTerm]:
    """The noise terms of a model whose layers may run in these modes."""

    def measure() -> Arrays:
        terms = [*_entry_terms(search, modes), *_inner_terms(search)]
        rows = [vars(term) | {"noise": term.noise.tolist()} for term in terms]
        return {"json": np.frombuffer(json.dumps(rows).encode(), np.uint8)}

    rows = json.loads(
        search.memo(measure, "noise", repr(modes), repr(search.costs))["json"].tobytes()
    )
    return [NoiseTerm(**row | {"noise": np.array(row["noise"])}) for row in rows]


def _spelled(modes: Iterable[Mode]) -> list[str]:
    return sorted(set(map(str, modes)))


def _integer_modes(recipe: Recipe, most_bits: int) -> list[Mode]:
    modes = recipe.scheme.target.modes
    return [mode for mode in modes if mode.is_integer and mode.activations.bits <= most_bits]


def _plain_8_bits(recipe: Recipe) -> Mode:
    return recipe.scheme.target.levels_like(recipe.scheme.default)[8]


def _entry_terms(search: Search, modes: Sequence[Mode]) -> list[NoiseTerm]:
    recipe = search.recipe_for([_plain_8_bits(search.recipe), *modes])
    integers = any(mode.is_integer for mode in modes)
    trials = [*(_activation_trials(recipe) if integers else ()), *_constant_trials(search, modes)]
    noises = _noises(search, [trial.change for trial in trials])
    return [
        NoiseTerm(layers, _spelled(where), noise * share, bool(trial.change.inputs))
        for trial, noise in zip(trials, noises, strict=True)
        for layers in [list(dict.fromkeys(op.layer for op in trial.operators))]
        for where, share in trial.shares
    ]


def _inner_terms(search: Search) -> list[NoiseTerm]:
    """Measure the layers of branches and loops, which no probe reaches, by narrowing them alone."""
    model, evaluator = search.recipe.model, search.calibration
    inner = {op.layer for op in set(model.operators) - set(model.main.operators)}
    layers = [layer for layer in search.free if layer in inner]
    size, terms = -(-len(layers) // TUNING.max_inner_runs), []
    # Half of the noise counts as that of the weights, which may keep 8 bits in a 16-bit mode.
    halves = [_spelled(_integer_modes(search.recipe, x)) for x in (8, search.finest.bits[0] // 2)]
    for start in range(0, len(layers), size or 1):
        batch = layers[start : start + size]
        wanted = dict.fromkeys(search.free, search.finest) | dict.fromkeys(batch, search.narrow)
        score = evaluator.score(search.choice(wanted))
        added = np.maximum((score.noise - evaluator.widest.noise).sum(0), 0)
        noise = added / (score.signal.sum(0) + 1e-30) / len(batch)
        terms += [NoiseTerm([x], modes, noise / 2, False) for x in batch for modes in halves]
    return terms


def _activation_trials(recipe: Recipe) -> list[_Trial]:
    graph, scheme, narrow = recipe.model.main, recipe.scheme, _plain_8_bits(recipe)
    shares = [(_integer_modes(recipe, 8), 1.0), (_integer_modes(recipe, 16), _WIDE_NOISE)]
    ends, io_types = (*graph.inputs, *graph.outputs), (*scheme.input_types, *scheme.output_types)
    stuck = {tensor for tensor, dtype in zip(ends, io_types, strict=True) if dtype.bits == 8}
    trials = []
    for group in groups_of(recipe, narrow):
        makers = [graph.producer[t] for t in group.tensors if t in graph.producer]
        readers = [op for t in group.tensors for op in graph.consumers[t]]
        grid = group.grid
        kernel = scheme.target.kernel(makers[0], narrow) if makers else None
        if kernel and kernel.narrow_table and makers[0].has_weights and grid.dtype.bits == 8:
            # This is the table's grid, whose noise is the table's. A reader would have its own.
            span = recipe.clamped(grid.dtype).spans[makers[0].outputs[0]]
            grid = activation_grid(span, grid.dtype, relative=not scheme.one_compatible)
        # Where 16 bits clip at the same ends, only the rounding can be saved.
        grid = grid if not scheme.one_compatible else Grid.of(DType.int32, grid.scale)
        operators = [op for op in (*makers, *readers) if recipe.resolve(op, narrow).is_integer]
        if operators and grid.dtype is not DType.int16 and stuck.isdisjoint(group.tensors):
            trials.append(_Trial(Change(dict.fromkeys(group.tensors, grid)), operators, shares))
    return trials


def _constant_trials(search: Search, modes: Sequence[Mode]) -> list[_Trial]:
    """One trial for each way in which the modes store an operator's constants.

    That of a dynamic-range mode includes the rounding of the operator's input.
    """
    recipe, trials = search.recipe, []
    plan_in, candidates = cache(recipe.uniform_plan), dict.fromkeys([_plain_8_bits(recipe), *modes])
    for op in recipe.model.main.operators:
        ways: dict[tuple[object, ...], dict[Mode, Mode]] = defaultdict(dict)
        wide = []  # The noise of 16-bit constants is a known share of that of 8-bit ones.
        for wanted in candidates:
            if (mode := recipe.resolve(op, wanted)) == FLOAT or not is_worthwhile(
                search, op, wanted
            ):
                continue
            stores_weights = op.layout or not mode.is_integer
            dtype = mode.weights if stores_weights else working_type(recipe.scheme, op, mode)
            if dtype.bits == 16:
                wide.append(mode)
            else:
                form = mode.granularity if stores_weights else None
                ways[dtype, form, mode.compute is Compute.dynamic][wanted] = mode
        for number, users in enumerate(ways.values()):
            if inputs := _rounded_constants(plan_in(next(iter(users))), op):
                shares = [([*users.values()], 1.0)]
                if wide and not number:
                    shares.append(([*users.values(), *wide], _WIDE_NOISE))
                trials.append(_Trial(Change(inputs={op: inputs}), [op], shares))
    return trials


def _rounded_constants(plan: Plan, op: Operator) -> dict[int, Tensor]:
    """An operator's constants as a plan rounds them: as floats, unless its kernel is dynamic."""
    rounded = dict(plan.matrices.get(op, {}))
    if op.layout and (planned := plan.weights.get(op)):
        rounded[op.layout.weights] = planned.weights
        rounded |= {} if planned.bias is None else {op.layout.bias: constant("", planned.bias)}
    if plan.modes[op].compute is Compute.dynamic:
        return rounded
    inputs = {index: constant("", tensor.values) for index, tensor in rounded.items()}
    for index, value in enumerate(plan.uses[op]):
        if value and value.grid and value.real is not None:
            values = value.grid.real(round_onto(value.real, value.grid))
            if not np.allclose(values, value.real, rtol=1e-4, atol=0):
                inputs[index] = constant("", values)
    return inputs


def _noises(search: Search, changes: list[Change]) -> Array:
    """Measure each change at the proxy outputs, scaled to add up to the narrow model's noise."""
    # The file format tells the simulation what integer weights under float activations mean.
    model = replace(search.recipe.model, format=search.recipe.scheme.target.format)
    last = behind_proxies(model.main)
    direct = np.array([not last.isdisjoint(change.rounding) for change in changes], bool)
    noises = np.zeros((len(changes), len(search.calibration.scorer.parts)))
    for chosen, probed in ((~direct, with_proxy_outputs(model)), (direct, model)):
        if chosen.any():
            noises[chosen] = _probed(search, Probe(probed), list(compress(changes, chosen)))
    if last:
        score = search.calibration.narrow
        real = score.noise.sum(0) / (score.signal.sum(0) + 1e-30)
        rest = np.maximum(real - noises[direct].sum(0), real * TUNING.min_proxy_share)
        noises[~direct] *= rest / (noises[~direct].sum(0) + 1e-300)
    return noises


def _probed(search: Search, probe: Probe, changes: list[Change]) -> Array:
    joined, sizes = probe.batched(changes, TUNING.noise_batch_work, TUNING.min_noise_samples)
    work = TUNING.compiled_noise_work if isinstance(search.costs, Cycles) else TUNING.noise_work
    count = probe.affordable(joined, work, TUNING.min_noise_samples)
    probe.load(_telling(search, count))
    return np.repeat(probe.noises(joined, "sensitivity") / sizes[:, None], sizes, axis=0)


def _telling(search: Search, count: int) -> Samples:
    """Pick samples to probe, half evenly and half by their share of the narrow model's noise.

    Rare samples often make most of it, and an even spread would miss them.
    """
    samples, score = search.calibration.scorer.samples, search.calibration.narrow
    if count >= len(samples):
        return samples
    noises = score.noise / (score.signal.sum(0) + 1e-30)
    shares = noises.sum(1) + 1e-300
    shares = np.cumsum(shares / shares.sum() + 1 / len(samples))
    picks = np.searchsorted(shares, shares[-1] * (np.arange(count) + 0.5) / count)
    return samples.picked(np.unique(picks).tolist())


def is_worthwhile(search: Search, op: Operator, wanted: Mode) -> bool:
    """Whether a mode is worth measuring. Dynamic range is not, where float is about as fast."""
    mode, costs = search.recipe.resolve(op, wanted), search.costs
    if wanted.compute is not Compute.dynamic or "weights8" not in search.levels:
        return True
    if wanted == search.recipe.scheme.default or mode.weights.bits < 8:
        return True
    return costs.operator(op, mode) < TUNING.dynamic_share * costs.operator(op, FLOAT)
