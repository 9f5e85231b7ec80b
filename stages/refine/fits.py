"""A recipe's fitted weights: made when a precision is first asked for, and kept in the cache."""

import copy
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from pipeline.cache import Arrays
from pipeline.formats.samples import Samples
from pipeline.graph import Array, DType, Grid, Operator
from pipeline.plan.recipe import Recipe
from pipeline.plan.weights import Fit, stored
from pipeline.run import Run
from pipeline.targets import Granularity, Precision
from stages.refine.fitting import Fitted, Method, corrected, fit_layers, layers_of


class Fits:
    def __init__(
        self, run: Run, recipe: Recipe, samples: Samples, method: Method, seed: int, label: str
    ) -> None:
        """`label` tells the recipes of one run apart in the cache."""
        # A copy keeps this stage's cache key, for fits that a later stage asks for.
        self.run, self.recipe, self.samples = copy.copy(run), recipe, samples
        self.method, self.seed, self.label = method, seed, label
        self.passes: dict[tuple[DType, Granularity], dict[Operator, Fitted]] = {}

    def fitted(self, op: Operator, precision: Precision) -> Fitted | None:
        """Activations of any width share the weights of one type. 16-bit weights need no help."""
        if precision.weights.bits > 8:
            return None
        default, target = self.recipe.scheme.default, self.recipe.scheme.target
        if precision[1:] == target.nearest(op, default)[1:]:
            precision = default
        elif precision.dtype is not target.narrow:
            precision = precision._replace(dtype=target.narrow)
        if precision[1:] not in self.passes:
            self.passes[precision[1:]] = self.run_pass(precision)
        return self.passes[precision[1:]].get(op)

    def run_pass(self, precision: Precision) -> dict[Operator, Fitted]:
        # At 8 bits the error from before is mostly noise, and fitting to noise does harm.
        upstream = precision == self.recipe.scheme.default and precision.weights is DType.int4
        method = replace(self.method, upstream=upstream and self.method.rounding)
        layers = layers_of(self.recipe.model)
        index = {op: i for i, op in enumerate(layers)}

        def compute() -> Arrays:
            # How BLAS splits a product among threads can change its last bits.
            with threadpool_limits(1):
                found = fit_layers(self.recipe, self.samples, precision, method, self.seed)
                return {f"{index[x.op]} {k}": v for x in found for k, v in _arrays(x).items()}

        kept = self.run.memo(compute, "fits", self.label, repr(precision))
        return {
            op: _from_arrays(op, self.recipe.nearest(op, precision).weights, kept, f"{i} ")
            for i, op in enumerate(layers)
            if f"{i} mean" in kept
        }


def _arrays(fitted: Fitted) -> dict[str, Array]:
    found = {"mean": fitted.mean}
    if (fit := fitted.fit) and (grid := fit.weights.grid) and fit.weights.data is not None:
        parameters = np.concatenate([grid.scale, grid.zero_point, [grid.axis]])
        found |= {"integers": fit.weights.data, "grid": parameters}
        found |= {} if fit.bias is None else {"bias": fit.bias}
    return found


def _from_arrays(op: Operator, dtype: DType, kept: Arrays, prefix: str) -> Fitted:
    fit = None
    if (parameters := kept.get(f"{prefix}grid")) is not None:
        scale, zero_point = parameters[:-1].reshape(2, -1)
        grid = Grid.of(dtype, scale, zero_point, int(parameters[-1]))
        fit = Fit(stored(op.sources[1], kept[f"{prefix}integers"], grid), kept.get(f"{prefix}bias"))
    return Fitted(op, kept[f"{prefix}mean"], fit)


@dataclass(frozen=True)
class Fitter:
    """What a recipe asks for a layer's weights: the steps that were kept."""

    fits: Fits
    rounding: bool
    bias: bool

    def __call__(self, op: Operator, precision: Precision) -> Fit | None:
        fitted = self.fits.fitted(op, precision)
        if fitted and fitted.fit and self.rounding:
            return fitted.fit
        if fitted and self.bias:
            return corrected(op, self.fits.recipe.fit(op, precision), fitted.mean, fitted.mean)
        return None
