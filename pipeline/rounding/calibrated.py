"""Chooses each operator's integer weights and bias to match the float one on real inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.analysis.weights import is_gate, sole_users
from pipeline.config.tuning import TUNING
from pipeline.engine.layerwise import Layerwise, affordable
from pipeline.formats.samples import Samples
from pipeline.graph import FLOAT, Array, Mode, Model, Operator
from pipeline.graph.tensor import stored
from pipeline.plan.apply import assembled
from pipeline.plan.recipe import Recipe, Rounding
from pipeline.plan.weights import RoundedWeights, constant_bias
from pipeline.rounding.gptq import compensated
from pipeline.rounding.patches import Patches
from pipeline.util.progress import track
from pipeline.util.workers import each

# Sums of the squares of larger products overflow float32.
_LARGEST = 1e14


@dataclass(frozen=True)
class Calibrated:
    """What the calibration samples gave for one weighted operator."""

    op: Operator
    mean: Array
    """The mean patch of the float operator's input."""
    rounded: RoundedWeights | None
    """None where the weights keep their nearest rounding."""


@dataclass(frozen=True)
class _Job:
    patches: Patches
    mode: Mode
    inputs: Array
    seen: Array
    """The inputs as the quantized operator gets them."""
    rounds: bool

    @property
    def elements(self) -> int:
        return self.inputs.size + self.rounds * self.patches.groups * self.patches.depth**2


def weighted_operators(model: Model) -> list[Operator]:
    return [op for op in model.main.operators if op.layout]


def calibrate_weights(recipe: Recipe, samples: Samples, mode: Mode) -> Iterator[Calibrated]:
    """Round every weighted operator for `mode`, in the way that `recipe.rounding` says."""
    model, method, own = recipe.model, recipe.rounding, sole_users(recipe.model)
    operators, samples = weighted_operators(model), affordable(model, samples)
    exact, quantized, twins = Layerwise(model, samples), None, {}
    # 4-bit weights absorb the error of earlier operators. At 8 bits that error is mostly noise.
    if method.compensate and mode == recipe.scheme.default and mode.weights.bits == 4:
        quantized = Layerwise(assembled(recipe.uniform_plan(mode)), samples)
        twins = dict(zip(operators, weighted_operators(quantized.model), strict=True))
    waiting: list[_Job] = []
    held = 0
    for op in track(operators, "round weights", len(operators)):
        resolved = recipe.resolve(op, mode)
        if resolved == FLOAT or is_gate(op) or op.data_input not in exact.live.made:
            continue
        patches = _patches(op, len(samples), method.seed)
        inputs = seen = patches.joined(exact.before(op, op.data_input, patches.take))
        if quantized:
            twin = twins[op]
            seen = patches.joined(quantized.before(twin, twin.data_input, patches.take))
        rounds = method.compensate and op in own and patches.depth <= TUNING.max_depth
        waiting.append(_Job(patches, resolved, inputs, seen, rounds))
        held += waiting[-1].elements
        # Operators that do not depend on each other's result are rounded side by side.
        if quantized or held > TUNING.patch_elements:
            for done in filter(None, each(lambda job: _calibrate(job, method), waiting)):
                if quantized and done.rounded:
                    quantized.exchange(twin, done.rounded.placed_in(twin))
                yield done
            waiting, held = [], 0
    yield from filter(None, each(lambda job: _calibrate(job, method), waiting))


def _patches(op: Operator, samples: int, seed: int) -> Patches:
    patches = Patches(op, seed)
    width = patches.groups * patches.depth
    room = TUNING.patch_elements // width // (4 if patches.groups > 1 else 1)
    rows = min(max(TUNING.patches_per_input * patches.depth, TUNING.min_patches), room)
    patches.count = max(-(-rows // samples), 1)
    return patches


def _calibrate(job: _Job, method: Rounding) -> Calibrated | None:
    patches, op = job.patches, job.patches.op
    rows = job.inputs.shape[1]
    if not rows or not _peak(job.inputs) * _peak(op.weights.values) < _LARGEST:
        return None
    weigh = np.full((1, rows), 1 / rows, np.float32)
    mean, seen_mean = weigh @ job.inputs, weigh @ job.seen
    if not job.rounds:
        return Calibrated(op, mean, None)
    weights = patches.matrix(op.weights.values)
    missing = None if job.seen is job.inputs else (job.inputs - job.seen) @ weights.mT
    seen = np.subtract(job.seen, seen_mean, out=job.seen) if method.correct_bias else job.seen
    covariance, scarcity = seen.mT @ seen / rows, patches.depth / rows
    if missing is not None:
        pull = seen.mT @ missing / rows
        damped = _damped(covariance, TUNING.absorb_damping * scarcity)
        weights = weights + np.linalg.solve(damped, pull).mT
    damped = _damped(covariance, TUNING.rounding_damping * scarcity)
    integers, grid = compensated(weights, damped, job.mode, op.channel_axis)
    offsets = None if (bias := constant_bias(op)) is None else bias.reshape(-1)
    rounded = RoundedWeights(stored(op.weights, patches.weights(integers), grid), offsets)
    if method.correct_bias:
        rounded = corrected(op, rounded, mean, seen_mean)
    return Calibrated(op, mean, rounded)


def _peak(values: Array) -> float:
    """The largest magnitude, at least 1. It is NaN if any value is."""
    return float(np.maximum(values.max(initial=1), -values.min(initial=0)))


def corrected(
    op: Operator, rounded: RoundedWeights, mean: Array, seen_mean: Array
) -> RoundedWeights:
    """Give rounded weights the bias with which the operator has its float mean output."""
    matrix = Patches(op, 0).matrix
    shift = mean @ matrix(op.weights.values).mT - seen_mean @ matrix(rounded.weights.values).mT
    bias = 0 if rounded.bias is None else rounded.bias.reshape(-1)
    return RoundedWeights(rounded.weights, shift.reshape(-1) + bias)


def _damped(covariance: Array, share: float) -> Array:
    """Shrink a covariance towards its diagonal, by more for a larger `share`."""
    damped = covariance.copy()
    diagonal = np.einsum("gii->gi", damped)
    usual = diagonal.mean(1, keepdims=True)
    # Some damping remains with any number of rows, and for inputs that never varied.
    added = (share + TUNING.min_damping) * (diagonal + TUNING.damping_blend * usual)
    diagonal += added + TUNING.idle_damping * usual + 1e-20
    return damped
