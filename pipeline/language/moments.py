"""Sums what rounding needs to know of a site's inputs, over all samples."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from pipeline.config.language import LANGUAGE
from pipeline.errors import UserError
from pipeline.graph import Array, Tensor
from pipeline.language.program import Site
from pipeline.language.stream import Stream
from pipeline.rounding.gptq import Compensator, damped, products, spans_of
from pipeline.util.mapped import release
from pipeline.util.workers import each

# No token counts for more than this many typical ones.
_MOST_WEIGHT = 4


@dataclass
class Moments:
    """Sums over the rows of a site's input, as the rounded model sees it."""

    rows: int
    squares: list[Array]
    """The products of the inputs with one another, in each span."""
    drift: Array | None = None
    """The products of the inputs with what earlier rounding has cost, by `is_projected`."""

    def __add__(self, other: "Moments") -> "Moments":
        squares = [ours + theirs for ours, theirs in zip(self.squares, other.squares, strict=True)]
        drift = None if self.drift is None or other.drift is None else self.drift + other.drift
        return Moments(self.rows + other.rows, squares, drift)

    @property
    def power(self) -> Array:
        """The mean square of each input."""
        return np.concatenate([np.diagonal(total[0]) / self.rows for total in self.squares])

    def covariances(self, damping: float) -> list[Array]:
        """Damped by more where there are few rows for each input."""
        return [damped(x / self.rows, damping * x.shape[1] / self.rows) for x in self.squares]

    def compensator(self, floor: float = 0.0) -> Compensator:
        """`floor` adds this share of the typical variance to each input's."""
        covariances = self.covariances(LANGUAGE.rounding_damping)
        for covariance in covariances:
            np.einsum("gii->gi", covariance)[:] += floor * np.median(self.power)
        return Compensator(covariances)

    def correction(self) -> Array:
        """The least-squares map from the inputs to what they have lost, [depth, lost]."""
        assert self.drift is not None
        pairs = zip(
            spans_of(len(self.drift)), self.covariances(LANGUAGE.absorb_damping), strict=True
        )
        parts = [np.linalg.solve(x[0], self.drift[span] / self.rows) for span, x in pairs]
        # Each span alone would make up for all of the loss.
        return np.concatenate([part / len(parts) for part in parts])


def is_projected(site: Site) -> bool:
    """Whether a site's loss is taken at its product's output, or else at its input."""
    outputs = site.products[0].weights.shape[0]
    return site.residual is not None or (len(site.products) == 1 and outputs < site.depth)


def _power(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows) + 1e-30)


def moments_of(site: Site, seen: Stream, exact: Stream | None = None) -> Moments:
    """Sum over a stream that stands at the site. With the `exact` one, the drift is summed too."""

    weights = site.products[0].weights.values
    gain = _power(weights).sum() / site.depth if site.residual else 0.0

    def summed(indices: range) -> Moments:
        def joined(stream: Stream, of: Tensor | None = None) -> Array:
            parts = (stream.rows(i, of) if of else stream.inputs(i, site) for i in indices)
            return np.concatenate([*parts])

        inputs = joined(seen)
        weigh = np.ones((len(inputs), 1), np.float32)
        if site.residual:
            # The next norm divides a token's error by the size of its hidden state.
            size = np.sqrt(_power(joined(seen, site.residual)) + gain * _power(inputs))[:, None]
            weigh = np.median(size) / np.maximum(size, np.median(size) / _MOST_WEIGHT)
        lost = None
        if exact:
            lost = joined(exact) - inputs
            lost = lost @ weights.T if is_projected(site) else lost
            if site.residual:
                lost += joined(exact, site.residual) - joined(seen, site.residual)
            lost *= weigh
        inputs *= weigh
        release()
        drift = None if lost is None else inputs.T @ lost
        return Moments(len(inputs), products(inputs[None]), drift)

    count = len(seen.states)
    step = max(LANGUAGE.batch_rows // len(seen.inputs(0, site)), 1)
    batches = [range(at, min(at + step, count)) for at in range(0, count, step)]
    groups = [batches[at :: LANGUAGE.batch_groups] for at in range(LANGUAGE.batch_groups)]
    total = reduce(add, each(lambda x: reduce(add, map(summed, x)), [*filter(None, groups)]))
    if not np.isfinite(total.power).all():
        raise UserError(
            f"The input of {site.products[0]} is not finite on the samples. Mend the float model."
        )
    return total
