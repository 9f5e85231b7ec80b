"""Rounds a language model's weights in running order. Each layer makes up for those before it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from pipeline.analysis.weights import address
from pipeline.config.language import LANGUAGE
from pipeline.graph import Array, DType, Grid, Mode, Tensor
from pipeline.graph.mode import Compute
from pipeline.graph.tensor import stored
from pipeline.language.moments import Moments, is_projected, moments_of
from pipeline.language.options import Modes
from pipeline.language.program import Program, Site
from pipeline.language.stream import Stream, advance, spread_positions
from pipeline.language.texts import some_of
from pipeline.plan.weights import by_slices, kept_in, require_roundable, round_weights
from pipeline.rounding.gptq import Compensator
from pipeline.rounding.recipes import Memo, weights_as_arrays, weights_from_arrays
from pipeline.run.cache import Arrays
from pipeline.util.mapped import Store, trim
from pipeline.util.progress import track
from pipeline.util.workers import each

decoded = spread_positions(LANGUAGE.decoded_share)


def compensated(
    weights: Tensor,
    mode: Mode,
    compensator: Compensator | None,
    wanted: Callable[[slice], Array] | None = None,
) -> Tensor:
    """Round a matrix in slices of rows, which `wanted` gives if they are not its own.

    Without a compensator, each weight goes to the nearest integer.
    """
    if compensator is None:
        return round_weights(weights, mode.encoding, 0, relative=True)
    require_roundable(weights, mode.block)
    integers, rows_of = np.empty(weights.shape, mode.weights.numpy), wanted or weights.rows

    def round_slice(rows: slice) -> Array:
        made, grid = compensator.round(rows_of(rows)[None], mode)
        integers[rows] = made[0]
        return grid.scale

    # Each slice takes a step for each column, so slices of few rows are slow.
    size = max(LANGUAGE.slice_weights, LANGUAGE.judged_rows * weights.shape[1])
    scale = np.concatenate(by_slices(round_slice, weights.values, size))
    dtype = mode.weights
    grid = Grid.in_blocks(dtype, scale, mode.block) if mode.block else Grid.of(dtype, scale)
    return stored(weights, integers, grid)


def as_floats(weights: Tensor) -> Tensor:
    return replace(weights, dtype=DType.float32, data=weights.values.astype("f4"), grid=None)


class EarlyWeights:
    """Gives the compensators of weights with several uses, whose covariances it sums."""

    def __init__(self, program: Program, texts: Sequence[Array], memo: Memo) -> None:
        self.program, self.texts = program, some_of(texts, LANGUAGE.early_tokens)
        self._sums = cache(partial(memo, self._summed, "shared weights", shared=True))

    def _summed(self) -> Arrays:
        program, totals = self.program, dict[int, Moments]()
        stream = Stream.of(program, self.texts, decoded)
        for site in program.sites:
            if keys := program.early & {address(op.weights) for op in site.products}:
                advance([stream], site)
                moments = moments_of(site, stream)
                totals |= {k: totals[k] + moments if k in totals else moments for k in keys}
        arrays = {}
        for at, key in enumerate(program.weights):
            if total := totals.get(key):
                arrays[f"{at} rows"] = np.array([total.rows, len(total.squares)])
                arrays |= {f"{at} {span}": x for span, x in enumerate(total.squares)}
        return arrays

    def moments(self, key: int) -> Moments | None:
        """None for a table that only lookups read."""
        at, sums = list(self.program.weights).index(key), self._sums()
        if f"{at} rows" not in sums:
            return None
        rows, spans = sums[f"{at} rows"].tolist()
        return Moments(rows, [sums[f"{at} {span}"] for span in range(spans)])

    def compensator(self, key: int) -> Compensator | None:
        moments, looked_up = self.moments(key), key in self.program.tables
        return moments.compensator(LANGUAGE.table_damping * looked_up) if moments else None


def rounded_in_order(
    early: EarlyWeights, texts: Sequence[Array], modes: Modes, memo: Memo
) -> dict[int, Tensor]:
    """Round the weights whose modes have integers. Each finished site goes to the cache."""
    program, store, done = early.program, Store(), dict[int, Tensor]()
    exact, seen = (Stream.of(program, texts, decoded) for _ in range(2))
    choice = [str(modes.get(key)) for key in program.weights]
    trim()
    left = [key for key, mode in modes.items() if mode.weights.bits <= 8]

    def settle(keys: list[int], compute: Callable[[], list[Tensor]]) -> None:
        def arrays() -> Arrays:
            made = (weights_as_arrays(x, f"{at} ") for at, x in enumerate(compute()))
            return {name: values for own in made for name, values in own.items()}

        kept = memo(arrays, "rounding", choice, len(done), shared=True)
        for at, key in enumerate(keys):
            made = weights_from_arrays(program.weights[key], modes[key].weights, kept, f"{at} ")
            done[key] = made = kept_in(store, made)
            if modes[key].compute is not Compute.dynamic and key not in program.tables:
                made = kept_in(store, as_floats(made))
            seen.weights[key] = made

    def at_start(key: int) -> list[Tensor]:
        return [compensated(program.weights[key], modes[key], early.compensator(key))]

    def at_site(site: Site, keys: list[int]) -> list[Tensor]:
        for stream in (exact, seen):
            advance([stream], site)
        moments = moments_of(site, seen, exact)
        steps: list[Callable[[], Any]] = [moments.compensator, moments.correction]
        compensator, correction = each(lambda step: step(), steps)

        def round_one(key: int) -> Tensor:
            weights = program.weights[key]

            def wanted(rows: slice) -> Array:
                own = weights.rows(rows)
                change = correction.T[rows] if is_projected(site) else own @ correction.T
                return np.asarray(own + change)

            return compensated(weights, modes[key], compensator, wanted)

        return list(map(round_one, keys))

    for key in (key for key in left if key in program.early):
        settle([key], partial(at_start, key))
    for site in track(program.sites, "round weights", len(program.sites)):
        own = (address(op.weights) for op in site.products)
        if keys := [key for key in own if key in left and key not in done]:
            settle(keys, partial(at_site, site, keys))
    return done
