"""Moves per-channel scale between operators, so that each channel uses more of its tensor's grid.

    CONV -> RELU -> CONV     =>     CONV * s -> RELU -> CONV / s

Each tensor, weights included, adds noise: its squared range times the summed gains of its
channels. Growing a channel lowers its gain and may raise the range. The factors minimize the sum.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Granularity, Mode, Operator, Tensor
from pipeline.graph.operator import Activation
from pipeline.plan.recipe import Recipe
from pipeline.rewrite.base import rewritten
from pipeline.rewrite.scaling import holding, rescaled
from pipeline.run.context import Run
from stages.refine.channels import Channels, by_tensor, measure_channels, with_channels
from stages.refine.gates import affordable_gates, wanting_gates, with_gates
from stages.refine.importance import gains, squares
from stages.refine.scale_groups import FIXED, SMOOTHING, ScaleGroups


@dataclass(frozen=True)
class _Noise:
    """One noise is range(sides * f)**2 * sum(gains / f**2), where f = factors[ids]**power."""

    ids: Array
    sides: Array
    """[side, channel]: the range is the sum of the sides' norms."""
    gains: Array
    power: int = 1


def channels_of(run: Run, samples: Samples, recipe: Recipe, label: str) -> Channels:
    tensors = with_channels(recipe.model.main)
    measure = partial(measure_channels, recipe.model, samples, tensors)
    return by_tensor(tensors, run.memo(lambda: {"ends": measure()}, label)["ends"])


def with_even_channels(run: Run, samples: Samples, recipe: Recipe, *, gates: bool) -> Recipe:
    tensors = with_channels(recipe.model.main)
    one_scale = recipe.scheme.default.granularity is Granularity.layer
    if not tensors or not (gates or one_scale or ScaleGroups(recipe.model, set(tensors), {}).ids):
        return recipe
    channels = channels_of(run, samples, recipe, "channels")
    if wanting := wanting_gates(recipe, channels) if gates else []:
        choose = partial(affordable_gates, recipe, wanting, samples)
        chosen = run.memo(lambda: {"chosen": choose()}, "gates")["chosen"]
        recipe, channels = with_gates(recipe, channels, list(compress(wanting, chosen)))
    return equalize(recipe, channels)


def equalize(recipe: Recipe, channels: Channels) -> Recipe:
    groups = ScaleGroups(recipe.model, set(channels.extremes), _rooms(recipe, channels))
    if not groups.ids:
        return recipe
    smoothing = (op for op in groups.absorbing if op.operands[1].name == SMOOTHING)
    channels = channels.floored(t for op in smoothing for t in (op.operands[0], op.outputs[0]))
    factors = _factors(_noises(groups, channels, recipe.scheme.default), groups.ceilings())
    scales = groups.spread(factors)
    changes = {op: [_absorbed(op, scales)] for op in groups.absorbing}
    grown = {tensor: channels.extremes[tensor] * scale for tensor, scale in scales.items()}
    spans = {tensor: (float(ends.min()), float(ends.max())) for tensor, ends in grown.items()}
    ranges = replace(recipe.ranges, observed={**recipe.ranges.observed, **spans})
    model = rewritten(recipe.model, lambda model: model.replacing(changes))
    return replace(recipe, model=model, ranges=ranges)


def _rooms(recipe: Recipe, channels: Channels) -> dict[Tensor, Array]:
    """How far the channels of each fused RELU6 can grow while it acts as a RELU.

    That holds only for inputs like the samples. So it is kept for weights with a single scale,
    which lose whole channels without it.
    """
    if recipe.scheme.default.granularity is Granularity.channel:
        return {}
    return {
        tensor: 6 / (TUNING.relu6_clearance * channels.extremes[tensor][1] + 1e-30)
        for tensor, op in recipe.model.main.producer.items()
        if op.activation is Activation.RELU6 and tensor in channels.extremes
    }


def _noises(groups: ScaleGroups, channels: Channels, mode: Mode) -> list[_Noise]:
    sides = {tensor: channels.sides(tensor) for tensor in channels.extremes}
    sizes = {tensor: reach.sum(0) for tensor, reach in sides.items()}
    gain = gains(groups.graph, sizes)
    steps = 4.0**-mode.activations.bits
    noises = [_Noise(ids, sides[t], gain[t] * steps) for t, ids in groups.ids.items()]
    by_channel = mode.granularity is Granularity.channel
    for op in groups.absorbing:
        if not op.layout:
            continue
        operand, result = op.data_input, op.outputs[0]
        if operand not in sizes or result not in sizes:
            continue
        power = squares(op, len(sizes[operand]))
        if power.shape[0] * power.shape[2] != len(sizes[operand]):
            continue
        # Twice the root of a sum over the taps stands in for the range of a row.
        inputs = 4 * np.square(sizes[operand] / TUNING.channel_spread) * 4.0**-mode.weights.bits
        taps = op.weights.size / power.size
        if operand in groups.ids and not (by_channel and len(power) > 1):
            columns = (gain[result].reshape(len(power), 1, -1) @ power).reshape(1, -1)
            noises.append(_Noise(groups.ids[operand], np.sqrt(columns), inputs * taps**0.5 * 4, -1))
        if result in groups.ids and not by_channel:
            rows = np.sqrt(power.max(2)).reshape(1, -1)
            seen = np.repeat(inputs.reshape(len(power), -1).sum(1), power.shape[1])
            noises.append(_Noise(groups.ids[result], rows, gain[result] * seen * taps**0.5))
    return noises


def _factors(noises: list[_Noise], ceilings: Array) -> Array:
    """Each round moves every factor towards where its own derivative is zero."""
    factors = np.ones(len(ceilings))
    ids = np.concatenate([noise.ids for noise in noises])
    for _ in range(TUNING.equalize_rounds):
        pulls = np.concatenate(
            [_pulls(n, factors[n.ids] ** n.power)[:: n.power] for n in noises], 1
        )
        up, down = (np.bincount(ids, pull, len(factors)) + 1e-300 for pull in pulls)
        factors *= np.clip((up / down) ** (1 / (TUNING.range_norm + 2)), 0.5, 2)
        np.minimum(factors, ceilings, out=factors)
        factors[FIXED] = 1
    return factors


def _pulls(noise: _Noise, factors: Array) -> Array:
    """By channel, how fast the noise falls and how fast it rises as the factor grows."""
    sides = noise.sides * factors
    peaks = sides.max(1, keepdims=True) + 1e-300
    powers = (sides / peaks) ** TUNING.range_norm
    sums = powers.sum(1, keepdims=True) + 1e-300
    norms = peaks * sums ** (1 / TUNING.range_norm)
    span, gain = norms.sum(), noise.gains / np.square(factors)
    return np.array([span * span * gain, span * gain.sum() * (norms * powers / sums).sum(0)])


def _absorbed(op: Operator, scales: dict[Tensor, Array]) -> Operator:
    result = scales.get(op.outputs[0])
    if op.layout:
        return rescaled(op, scales.get(op.data_input), result)
    index = int(op.operands[1].is_constant)
    if op.operands[index].name == SMOOTHING:
        result = (1 if result is None else result) / scales.get(op.operands[0], np.ones(1))
    if result is None:
        return op
    return op.with_inputs({index: holding(op.operands[index], op.operands[index].values * result)})
