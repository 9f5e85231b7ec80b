"""Fits each layer's integer weights and bias to what the float layer gives on real inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipeline.engine.workers import each
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Model, Operator
from pipeline.plan.apply import apply
from pipeline.plan.recipe import Recipe
from pipeline.plan.weights import Fit, stored
from pipeline.progress import track
from pipeline.targets import FLOAT, Precision
from pipeline.targets.rule import LAYERS
from stages.refine.gates import is_gate
from stages.refine.gptq import compensated
from stages.refine.patches import Patches
from stages.refine.scaling import private
from stages.refine.stream import Stream, affordable

# A layer sees this many patches for each of its inputs, within these bounds.
_ROWS_PER_INPUT, _FEWEST_ROWS, _MOST_ELEMENTS = 24, 4096, 2**23
# The inputs of a 3x3 convolution over 512 channels. The covariance of more takes gigabytes.
DEEPEST = 4608
# Sums of the squares of larger products overflow float32.
_LARGEST = 1e14
# How strongly few rows damp the rounding, and the fit to the layers before, which overfits sooner.
_ROUNDING_DAMPING, _FIT_DAMPING = 0.2, 2.0


@dataclass(frozen=True)
class Method:
    rounding: bool
    """Compensate rounding errors."""
    bias: bool
    """Correct the mean error in the bias."""
    upstream: bool = False
    """Take the inputs from the quantized layers before, and absorb what can be of their error."""


@dataclass(frozen=True)
class Fitted:
    op: Operator
    mean: Array
    """The float layer's mean patch."""
    fit: Fit | None
    """None where the weights keep their nearest rounding."""


@dataclass(frozen=True)
class _Job:
    patches: Patches
    precision: Precision
    inputs: Array
    seen: Array
    """The inputs as the quantized layer gets them."""
    rounds: bool

    @property
    def elements(self) -> int:
        return self.inputs.size + self.rounds * self.patches.groups * self.patches.depth**2


def layers_of(model: Model) -> list[Operator]:
    return [op for op in model.main.operators if op.code in LAYERS]


def fit_layers(
    recipe: Recipe, samples: Samples, precision: Precision, method: Method, seed: int
) -> Iterator[Fitted]:
    """For the model with all its layers in `precision`."""
    model, own, layers = recipe.model, private(recipe.model), layers_of(recipe.model)
    samples = affordable(model, samples)
    exact, rounded, twins = Stream(model, samples), None, {}
    if method.upstream:
        rounded = Stream(apply(recipe.uniform_plan(precision)), samples)
        twins = dict(zip(layers, layers_of(rounded.model), strict=True))
    waiting: list[_Job] = []
    held = 0
    for op in track(layers, "fit weights", len(layers)):
        layer, wanted = LAYERS[op.code], recipe.nearest(op, precision)
        if wanted is FLOAT or is_gate(op) or op.sources[layer.source] not in exact.live.made:
            continue
        patches = _patches(op, len(samples), seed)
        inputs = seen = patches.joined(exact.before(op, op.sources[layer.source], patches.take))
        if rounded:
            twin = twins[op]
            seen = patches.joined(rounded.before(twin, twin.sources[layer.source], patches.take))
        rounds = method.rounding and op in own and patches.depth <= DEEPEST
        waiting.append(_Job(patches, wanted, inputs, seen, rounds))
        held += waiting[-1].elements
        # Layers that do not depend on each other's result are fitted side by side.
        if rounded or held > _MOST_ELEMENTS:
            for fitted in filter(None, each(lambda job: _fit(job, method), waiting)):
                if rounded and fitted.fit:
                    rounded.exchange(twin, twin.with_inputs(fitted.fit.inputs(op)))
                yield fitted
            waiting, held = [], 0
    yield from filter(None, each(lambda job: _fit(job, method), waiting))


def _patches(op: Operator, samples: int, seed: int) -> Patches:
    patches = Patches(op, seed)
    room = _MOST_ELEMENTS // (patches.groups * patches.depth) // (4 if patches.groups > 1 else 1)
    rows = min(max(_ROWS_PER_INPUT * patches.depth, _FEWEST_ROWS), room)
    patches.count = max(-(-rows // samples), 1)
    return patches


def _fit(job: _Job, method: Method) -> Fitted | None:
    patches, op = job.patches, job.patches.op
    rows = job.inputs.shape[1]
    if not rows or not _peak(job.inputs) * _peak(op.sources[1].values) < _LARGEST:
        return None
    weigh = np.full((1, rows), 1 / rows, np.float32)
    mean, seen_mean = weigh @ job.inputs, weigh @ job.seen
    if not job.rounds:
        return Fitted(op, mean, None)
    weights = patches.matrix(op.sources[1].values)
    missing = None if job.seen is job.inputs else (job.inputs - job.seen) @ weights.mT
    seen = np.subtract(job.seen, seen_mean, out=job.seen) if method.bias else job.seen
    covariance, scarcity = seen.mT @ seen / rows, patches.depth / rows
    if missing is not None:
        pull = seen.mT @ missing / rows
        weights = weights + np.linalg.solve(_damped(covariance, _FIT_DAMPING * scarcity), pull).mT
    axis = LAYERS[op.code].axis
    integers, grid = compensated(
        weights, _damped(covariance, _ROUNDING_DAMPING * scarcity), job.precision, axis
    )
    bias = op.input(LAYERS[op.code].bias)
    offsets = np.resize(bias.values, patches.shape[axis]) if bias else None  # One can serve all.
    fit = Fit(stored(op.sources[1], patches.weights(integers), grid), offsets)
    return Fitted(op, mean, corrected(op, fit, mean, seen_mean) if method.bias else fit)


def _peak(values: Array) -> float:
    """The largest magnitude, at least 1. It is NaN if any value is."""
    return float(np.maximum(values.max(initial=1), -values.min(initial=0)))


def corrected(op: Operator, fit: Fit, mean: Array, seen_mean: Array) -> Fit:
    """With a bias that gives the layer the float layer's mean output."""
    matrix = Patches(op, 0).matrix
    shift = mean @ matrix(op.sources[1].values).mT - seen_mean @ matrix(fit.weights.values).mT
    return Fit(fit.weights, shift.reshape(-1) + (0 if fit.bias is None else fit.bias.reshape(-1)))


def _damped(covariance: Array, share: float) -> Array:
    """Shrunk towards its diagonal, as far as the few rows behind it call for."""
    damped = covariance.copy()
    diagonal = np.einsum("gii->gi", damped)
    usual = diagonal.mean(1, keepdims=True)
    # Some damping remains with any number of rows, and for inputs that never varied.
    diagonal += (share + 0.002) * (diagonal + 0.2 * usual) + 1e-3 * usual + 1e-20
    return damped
