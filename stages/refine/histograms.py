"""Streamed histograms of activations, and the ranges that rules by element take from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.engine.session import Session
from pipeline.engine.work import within
from pipeline.formats.samples import Samples
from pipeline.graph import Array, Model, Range
from pipeline.plan.groups import Group
from pipeline.util.progress import track

# An 8-bit grid has this many steps.
_STEPS = 255


@dataclass(frozen=True)
class Histogram:
    """The distribution of the values in a group of tensors that share a grid."""

    span: Range
    shares: Array
    """Each bin has this share of the elements. Exact zeros never round or clip, so are in none."""
    overshoots: Array
    """A new sample that leaves the span does so by this much on average, below and above."""
    rarity: float
    """This share of the elements is expected to leave the span."""

    @property
    def centres(self) -> Array:
        low, high = self.span
        return low + (np.arange(TUNING.bins) + 0.5) * (high - low) / TUNING.bins

    def clipping(self, side: int, limits: Array, *, unseen: bool = True) -> Array:
        """The mean squared error from clipping one side (0 is the low one) at each limit."""
        sign = 2 * side - 1
        beyond = np.maximum(sign * (self.centres - limits[:, None]), 0)
        error: Array = np.square(beyond) @ self.shares
        overshoot = self.overshoots[side]
        if unseen and overshoot > 0:
            gap = sign * (limits - self.span[side])
            inside = np.square(np.minimum(gap, 0) - overshoot) + overshoot**2
            error = error + self.rarity * inside * np.exp(-np.maximum(gap, 0) / overshoot)
        return error

    def rounding(self, width: float) -> float:
        """The mean squared error from rounding onto a range of this width."""
        return float(self.shares.sum()) * (width / _STEPS) ** 2 / 12

    def best(self, gains: Sequence[float]) -> Range:
        """The range with the least error, if clipping each side counts `gains` times as much."""
        limits = [end * np.geomspace(1 / 16, 2, 81) for end in self.span]
        low, high = (gains[side] * self.clipping(side, limits[side]) for side in (0, 1))
        errors = low[:, None] + high + self.rounding(1) * np.square(limits[1] - limits[0][:, None])
        i, j = np.unravel_index(errors.argmin(), errors.shape)
        return float(limits[0][i]), float(limits[1][j])

    def percentile(self, percent: float) -> Range:
        """Leaves out 100 - `percent` of the elements on each side."""
        out, (low, high) = 1 - percent / 100, self.span
        below, above = (
            (np.cumsum(x) <= out).sum() / TUNING.bins for x in (self.shares, self.shares[::-1])
        )
        return min(low + below * (high - low), 0), max(high - above * (high - low), 0)

    def least_divergent(self) -> Range:
        """The range whose rounded distribution has the least KL divergence from the clipped one."""
        candidates = [self.percentile(100 - out) for out in (0, *np.geomspace(1e-4, 1, 24))]
        return min(candidates, key=self._divergence)

    def _divergence(self, span: Range) -> float:
        below, above = self.centres < span[0], self.centres > span[1]
        kept = self.shares[~(below | above)]
        if len(kept) < _STEPS or not kept.any():
            return np.inf
        clipped = kept.copy()
        clipped[[0, -1]] += self.shares[below].sum(), self.shares[above].sum()
        step, used = np.arange(len(kept)) * _STEPS // len(kept), clipped > 0
        rounded = (np.bincount(step, kept) / np.maximum(np.bincount(step, used), 1))[step]
        p, q = (x[used] / x[used].sum() for x in (clipped, rounded))
        return float(p @ np.log(p / np.maximum(q, 1e-12)))


def counted_samples(model: Model, samples: Samples) -> Samples:
    """As many of the samples as are worth counting."""
    samples = samples.spread(TUNING.histogram_samples)
    return within(TUNING.histogram_work, model, samples, TUNING.min_histogram_samples)


def histograms(model: Model, groups: Sequence[Group], *sets: Samples) -> list[list[Histogram]]:
    """For each set of samples, count a histogram for each group over its grid's span.

    Values outside it count at the ends. The first set holds the samples of the others.
    """
    if not groups:
        return [[] for _ in sets]
    samples = sets[0]
    watched = [group.entries(model.main) for group in groups]
    spans = [group.grid.span for group in groups]
    outputs = tuple(tensor for tensors in watched for tensor in tensors)
    session = Session.simulating(model, replace(model.main, outputs=outputs))

    axes = np.array([(low, high, (TUNING.bins - 0.01) / (high - low)) for low, high in spans], "f4")
    most = max(TUNING.histogram_values // (len(samples) * len(outputs)), TUNING.histogram_elements)

    def count(index: int, made: list[Array]) -> tuple[Array, Array]:
        """By group, the bins; and the two peaks, the elements and how many were counted."""
        values = iter(made)
        counts, facts = np.empty((len(groups), TUNING.bins), np.int32), np.empty((len(groups), 4))
        for row, (tensors, (low, high, rate)) in enumerate(zip(watched, axes, strict=True)):
            whole = [next(values).reshape(-1) for _ in tensors]
            some = np.concatenate([_spread(x, index, most) for x in whole])
            np.fmin(np.fmax(some, low, out=some), high, out=some)
            zeros = len(some) - np.count_nonzero(some != 0)
            some -= low
            some *= rate
            counts[row] = np.bincount(some.astype(np.intp), minlength=TUNING.bins)
            counts[row, int(-low * rate)] -= zeros
            below = min(-low, max(-x.min(initial=0) for x in whole))
            above = min(high, max(x.max(initial=0) for x in whole))
            facts[row] = below, above, sum(map(len, whole)), len(some) + 1
        return counts, facts

    totals = np.zeros((len(sets), len(groups), TUNING.bins))
    rows: list[list[Array]] = [[] for _ in sets]
    counted = track(session.run_all(samples, count), "histograms", len(samples))
    for position, (counts, facts) in zip(samples.indices, counted, strict=True):
        for at, own in enumerate(sets):
            if position in own.indices:
                totals[at] += counts / (facts[:, 3:] * len(own))
                rows[at].append(facts)
    return [_finished(spans, *pair) for pair in zip(totals, rows, strict=True)]


def _finished(spans: list[Range], total: Array, rows: list[Array]) -> list[Histogram]:
    # The samples' largest peaks tell how far a new peak will lie beyond them.
    top = max(len(rows) // TUNING.samples_per_peak, 2)
    peaks = np.sort(np.array(rows)[..., :2], axis=0)[-top:]
    overshoots = (peaks - peaks[0]).sum(0) / max(len(peaks) - 1, 1)
    rarities = TUNING.unseen_weight / np.maximum(np.array(rows)[..., 2].sum(0), 1)
    return list(map(Histogram, spans, total, overshoots, rarities))


def _spread(values: Array, index: int, most: int) -> Array:
    """Take an even subset, by a stride coprime to the size so that every channel has its turn."""
    stride = -(-len(values) // most) or 1
    while math.gcd(stride, len(values) or 1) > 1:
        stride += 1
    return values[index % stride :: stride]
