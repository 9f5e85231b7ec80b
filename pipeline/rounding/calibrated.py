"""Chooses each operator's integer weights and bias to match the float one on real inputs."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pipeline.analysis.weights import is_gate, sole_users
from pipeline.config.tuning import TUNING
from pipeline.engine.layerwise import Layerwise, affordable
from pipeline.engine.work import within
from pipeline.formats.samples import Samples
from pipeline.graph import FLOAT, Array, Mode, Model, Operator, Tensor
from pipeline.graph.tensor import stored
from pipeline.plan.apply import assembled
from pipeline.plan.recipe import Recipe, Rounding
from pipeline.plan.weights import RoundedWeights, constant_bias, kept_in, require_roundable
from pipeline.rounding.gptq import Compensator, damped, products, spans_of
from pipeline.rounding.patches import Patches
from pipeline.util.mapped import Store
from pipeline.util.progress import track
from pipeline.util.workers import each, started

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
    headroom: float

    @property
    def span(self) -> int:
        """Errors cancel among this many inputs. 8-bit weights, with less error, get fewer."""
        return TUNING.max_depth if self.mode.weights.bits < 8 else TUNING.max_int8_depth

    @property
    def elements(self) -> int:
        depth = self.patches.depth
        covariance = self.patches.groups * depth * min(depth, self.span)
        return self.inputs.size + self.rounds * covariance


def weighted_operators(model: Model) -> list[Operator]:
    return [op for op in model.main.operators if op.layout]


def calibrate_weights(recipe: Recipe, samples: Samples, mode: Mode) -> Iterator[Calibrated]:
    """Round every weighted operator for `mode`, in the way that `recipe.rounding` says."""
    model, method, own = recipe.model, recipe.rounding, sole_users(recipe.model)
    operators, samples = weighted_operators(model), affordable(model, samples)
    if mode.weights.bits == 8:
        samples = within(TUNING.int8_round_work, model, samples, 2 * TUNING.min_round_samples)
    exact, quantized, twins = Layerwise(model, samples), None, {}
    # 4-bit weights absorb the error of earlier operators. At 8 bits that error is mostly noise.
    if method.compensate and mode == recipe.scheme.default and mode.weights.bits == 4:
        quantized = Layerwise(assembled(recipe.uniform_plan(mode)), samples)
        twins = dict(zip(operators, weighted_operators(quantized.model), strict=True))
    headroom = recipe.scheme.target.runtime.weight_headroom
    waiting: deque[tuple[int, Callable[[], Calibrated | None]]] = deque()
    store, room = Store(), 3 * TUNING.patch_elements
    shared: dict[tuple[object, ...], _Shared] = defaultdict(lambda: _Shared(method, store))
    for op in track(operators, "round weights", len(operators)):
        resolved = recipe.resolve(op, mode)
        if resolved == FLOAT or is_gate(op) or op.data_input not in exact.live.made:
            continue
        # A mode in blocks leaves its stand-ins to the rounding of their own mode.
        if mode.block and not resolved.block and mode != recipe.scheme.default:
            continue
        if op.bias and not op.bias.is_constant:
            continue
        patches = _patches(op, len(samples), method.seed)
        inputs = seen = np.concatenate(exact.before(op, op.data_input, patches.take), 1)
        if quantized:
            twin = twins[op]
            seen = np.concatenate(quantized.before(twin, twin.data_input, patches.take), 1)
        job = _Job(patches, resolved, inputs, seen, method.compensate and op in own, headroom)
        if method.compensate and op not in own and op in recipe.weights:
            form = op.code, op.weights.shape, patches.groups, resolved.encoding
            shared[recipe.weights[op], *form].add(job)
            continue
        waiting.append((job.elements, started(partial(_calibrate, job, method))))
        # An operator is rounded while the next one's inputs are gathered, unless they depend on it.
        while sum(size + 1 for size, _ in waiting) > (0 if quantized else room):
            if done := waiting.popleft()[1]():
                if quantized and done.rounded:
                    quantized.exchange(twin, done.rounded.placed_in(twin))
                yield done
    yield from filter(None, (result() for _, result in waiting))
    for results in each(_Shared.calibrated, [*shared.values()]):
        yield from results


def _patches(op: Operator, samples: int, seed: int) -> Patches:
    patches = Patches(op, seed)
    width = patches.groups * patches.depth
    thrift = 4 if patches.groups > 1 else 1  # Each group has few inputs, and costs a transposition.
    wanted = max(TUNING.patches_per_input * patches.depth, TUNING.min_patches // thrift)
    rows = min(wanted, TUNING.patch_elements // width // thrift)
    patches.count = max(-(-rows // samples), 1)
    return patches


def _means(job: _Job) -> tuple[Array, Array] | None:
    """The mean of the inputs and that of those seen, unless the operator cannot be calibrated."""
    rows = job.inputs.shape[1]
    if not rows or not _peak(job.inputs) * _peak(job.patches.op.weights.values) < _LARGEST:
        return None
    weigh = np.full((1, rows), 1 / rows, np.float32)
    return weigh @ job.inputs, weigh @ job.seen


def _calibrate(job: _Job, method: Rounding) -> Calibrated | None:
    patches, op, rows = job.patches, job.patches.op, job.inputs.shape[1]
    if (means := _means(job)) is None:
        return None
    if not job.rounds:
        return Calibrated(op, means[0], None)
    weights = patches.matrix(op.weights.values)
    missing = None if job.seen is job.inputs else (job.inputs - job.seen) @ weights.mT
    seen = np.subtract(job.seen, means[1], out=job.seen) if method.correct_bias else job.seen
    covariances = [total / rows for total in products(seen, job.span)]
    if missing is not None:
        weights = weights.copy()
        for span, covariance in zip(spans_of(patches.depth, job.span), covariances, strict=True):
            steady = damped(covariance, TUNING.absorb_damping * (covariance.shape[1] / rows))
            change = np.linalg.solve(steady, seen[..., span].mT @ missing / rows)
            weights[..., span] += change.mT
            if span.stop < patches.depth:
                missing -= seen[..., span] @ change
    rounded = _rounded(patches, weights, covariances, rows, job.mode, job.headroom)
    return _finished(op, rounded, means, method)


def _rounded(
    patches: Patches,
    weights: Array,
    covariances: list[Array],
    rows: int,
    mode: Mode,
    headroom: float = 1.0,
) -> Tensor:
    op = patches.op
    if mode.block:
        require_roundable(op.weights, mode.block)
    steady = [damped(x, TUNING.rounding_damping * (x.shape[1] / rows)) for x in covariances]
    integers, grid = Compensator(steady).round(weights, mode, op.channel_axis, headroom)
    return stored(op.weights, patches.weights(integers), grid)


def _finished(
    op: Operator, weights: Tensor, means: tuple[Array, Array], method: Rounding
) -> Calibrated:
    offsets = None if (bias := constant_bias(op)) is None else bias.reshape(-1)
    rounded = RoundedWeights(replace(weights, name=op.weights.name), offsets)
    rounded = corrected(op, rounded, *means) if method.correct_bias else rounded
    return Calibrated(op, means[0], rounded)


class _Shared:
    """Sums the covariances over the uses of a shared weight, which is then rounded once."""

    def __init__(self, method: Rounding, store: Store) -> None:
        self.method, self.store, self.rows = method, store, 0
        self.sums: list[Array] = []
        self.means: dict[Operator, tuple[Array, Array]] = {}

    def add(self, job: _Job) -> None:
        if (means := _means(job)) is None:
            return
        self.patches, self.mode, self.means[job.patches.op] = job.patches, job.mode, means
        seen = job.seen - means[1] if self.method.correct_bias else job.seen
        sums = products(seen, job.span)
        for total, earlier in zip(sums, self.sums, strict=False):
            total += earlier
        self.sums = list(map(self.store.keep, sums))
        self.rows += seen.shape[1]

    def calibrated(self) -> list[Calibrated]:
        if not self.rows:
            return []
        patches, covariances = self.patches, [total / self.rows for total in self.sums]
        weights = patches.matrix(patches.op.weights.values)
        rounded = _rounded(patches, weights, covariances, self.rows, self.mode)
        rounded = kept_in(self.store, rounded)
        return [_finished(op, rounded, means, self.method) for op, means in self.means.items()]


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
