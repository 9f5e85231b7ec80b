"""Puts calibrated weights into a recipe, by way of the cache."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from pipeline.formats.samples import Samples
from pipeline.graph import Array, DType, Grid, Mode, Operator
from pipeline.graph.tensor import stored
from pipeline.plan.recipe import Recipe
from pipeline.plan.weights import RoundedWeights
from pipeline.rounding.calibrated import (
    Calibrated,
    calibrate_weights,
    corrected,
    weighted_operators,
)
from pipeline.run.cache import Arrays

Memo = Callable[..., Arrays]
"""`Run.memo` of the stage that asks for the rounding."""


def with_calibrated_weights(
    memo: Memo, recipe: Recipe, samples: Samples | None, modes: Iterable[Mode]
) -> Recipe:
    """The recipe with calibrated weights for these modes too. Wider weights than int8 need none."""
    method, scheme = recipe.rounding, recipe.scheme
    for mode in modes if method.compensate or method.correct_bias else ():
        if samples and mode.weights.bits <= 8 and mode.encoding not in recipe.rounding.encodings:
            # Modes with the same encoding share their weights, so one of them stands for all.
            narrow = Mode(scheme.target.narrow, *mode.encoding)
            narrow = mode if mode.weights is DType.uint4 else narrow  # It has no 8-bit kernels.
            chosen = scheme.default if mode.encoding == scheme.default.encoding else narrow
            recipe = with_results(recipe, chosen, calibrated(memo, recipe, samples, chosen))
    return recipe


def calibrated(memo: Memo, recipe: Recipe, samples: Samples, mode: Mode) -> list[Calibrated]:
    """The results of `calibrate_weights`, from the cache if it has them."""
    operators, method = weighted_operators(recipe.model), recipe.rounding

    def compute() -> Arrays:
        index = {op: i for i, op in enumerate(operators)}
        # How BLAS splits a product among threads can change its last bits.
        with threadpool_limits(1):
            results = calibrate_weights(recipe, samples, mode)
            return {f"{index[x.op]} {k}": v for x in results for k, v in _arrays(x).items()}

    kept = memo(compute, "rounding", repr(mode), method.compensate, method.correct_bias)
    return [
        _from_arrays(op, recipe.resolve(op, mode).weights, kept, f"{i} ")
        for i, op in enumerate(operators)
        if f"{i} mean" in kept
    ]


def with_results(recipe: Recipe, mode: Mode, results: list[Calibrated]) -> Recipe:
    """The recipe with as much of the results as its `rounding` settings take."""
    method, weights = recipe.rounding, {}
    for result in results:
        key = result.op, recipe.resolve(result.op, mode).encoding
        if result.rounded and method.compensate:
            weights[key] = result.rounded
        elif method.correct_bias:
            weights[key] = corrected(result.op, recipe.nearest(*key), result.mean, result.mean)
    encodings = method.encodings | {mode.encoding}
    method = replace(method, encodings=encodings, weights={**weights, **method.weights})
    return replace(recipe, rounding=method)


def _arrays(result: Calibrated) -> dict[str, Array]:
    arrays, rounded = {"mean": result.mean}, result.rounded
    if rounded and (grid := rounded.weights.grid) and rounded.weights.data is not None:
        parameters = np.concatenate([grid.scale, grid.zero_point, [grid.axis]])
        arrays |= {"integers": rounded.weights.data, "grid": parameters}
        arrays |= {} if rounded.bias is None else {"bias": rounded.bias}
    return arrays


def _from_arrays(op: Operator, dtype: DType, kept: Arrays, prefix: str) -> Calibrated:
    rounded = None
    if (parameters := kept.get(f"{prefix}grid")) is not None:
        scale, zero_point = parameters[:-1].reshape(2, -1)
        grid = Grid.of(dtype, scale, zero_point, int(parameters[-1]))
        weights = stored(op.weights, kept[f"{prefix}integers"], grid)
        rounded = RoundedWeights(weights, kept.get(f"{prefix}bias"))
    return Calibrated(op, kept[f"{prefix}mean"], rounded)
