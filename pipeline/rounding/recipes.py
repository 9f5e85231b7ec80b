"""Puts calibrated weights into a recipe, by way of the cache."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from pipeline.formats.samples import Samples
from pipeline.graph import Array, DType, Grid, Mode, Operator, Tensor
from pipeline.graph.tensor import stored
from pipeline.plan.recipe import Recipe
from pipeline.plan.weights import RoundedWeights, kept_in
from pipeline.rounding.calibrated import (
    Calibrated,
    calibrate_weights,
    corrected,
    weighted_operators,
)
from pipeline.run.cache import Arrays
from pipeline.util.mapped import Store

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
            if mode.weights is DType.uint4 or mode.block:  # These have no 8-bit kernels.
                narrow = mode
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
            return _as_arrays(calibrate_weights(recipe, samples, mode), index)

    kept = memo(compute, "rounding", repr(mode), method.compensate, method.correct_bias)
    return [
        _from_arrays(op, recipe.resolve(op, mode).weights, kept, i)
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
    # A table that is a layer's weights too takes their rounding, and so is stored once.
    for (op, encoding), rounded in [*weights.items()]:
        for use in recipe.weights[op].uses if op in recipe.weights else ():
            if use.info.table is not None and use.weights.shape == op.weights.shape:
                table = replace(rounded.weights, name=use.weights.name)
                weights[use, encoding] = RoundedWeights(table, None)
    encodings = method.encodings | {mode.encoding}
    method = replace(method, encodings=encodings, weights={**weights, **method.weights})
    return replace(recipe, rounding=method)


def weights_as_arrays(weights: Tensor, prefix: str = "") -> dict[str, Array]:
    """Rounded weights in the form that the cache takes."""
    data, grid = weights.data, weights.grid
    assert data is not None and grid
    parts = {"integers": data, "scale": grid.scale, "zero": grid.zero_point}
    parts["form"] = np.array([grid.axis, grid.block])
    return {prefix + name: values for name, values in parts.items()}


def weights_from_arrays(original: Tensor, dtype: DType, kept: Arrays, prefix: str = "") -> Tensor:
    grid = Grid(
        dtype, kept[f"{prefix}scale"], kept[f"{prefix}zero"], *kept[f"{prefix}form"].tolist()
    )
    return stored(original, kept[f"{prefix}integers"], grid)


def _as_arrays(results: Iterable[Calibrated], index: Mapping[Operator, int]) -> Arrays:
    """Each result's arrays. Of the uses of one weight, the first holds it for the others."""
    arrays: dict[str, Array] = {}
    store, holders = Store(), dict[int, tuple[int, Grid | None]]()
    for result in results:
        at, rounded = index[result.op], result.rounded
        arrays[f"{at} mean"] = result.mean
        if rounded:
            grid = rounded.weights.grid  # Holding it keeps its id from being used again.
            holder, _ = holders.setdefault(id(grid), (at, grid))
            arrays[f"{at} holder"] = np.array(holder)
            if holder == at:
                arrays |= weights_as_arrays(kept_in(store, rounded.weights), f"{at} ")
            if rounded.bias is not None:
                arrays[f"{at} bias"] = rounded.bias
    return arrays


def _from_arrays(op: Operator, dtype: DType, kept: Arrays, at: int) -> Calibrated:
    rounded = None
    if (holder := kept.get(f"{at} holder")) is not None:
        weights = weights_from_arrays(op.weights, dtype, kept, f"{holder} ")
        rounded = RoundedWeights(weights, kept.get(f"{at} bias"))
    return Calibrated(op, kept[f"{at} mean"], rounded)
