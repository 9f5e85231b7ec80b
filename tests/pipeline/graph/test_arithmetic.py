"""Grids and roundings, against values worked out on paper or in exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from pipeline.graph import DType, Grid
from pipeline.graph.arithmetic import (
    asymmetric,
    exact_channels,
    fixed_grid,
    round_away,
    round_bias,
    round_constant,
    round_onto,
    symmetric,
    whole_grid,
)


def floats(*values):
    return np.array(values, np.float32)


def single(exact):
    """Round a fraction to the 24 bits of a float32, without NumPy."""
    unit = Fraction(2) ** (math.frexp(exact)[1] - 24)
    return round(exact / unit) * unit


def half_away(exact):
    return int(math.copysign(math.floor(abs(exact) + Fraction(1, 2)), exact))


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_halves_round_away_from_zero_and_nothing_below_them_does(kind):
    below = np.nextafter(kind(0.5), kind(0))
    values = np.array([0.5, 1.5, 2.5, -0.5, -2.5, below, -below, 2**23 + 1], kind)
    assert round_away(values).tolist() == [1, 2, 3, -1, -3, 0, 0, 2**23 + 1]


@pytest.mark.parametrize(
    ("low", "high", "scale", "zero", "ends"),
    [
        (-16, 47.75, 0.25, 64, (-16, 47.75)),
        (10, 255, 1, 0, (0, 255)),
        (-510, -3, 2, 255, (-510, 0)),
        (-2.5, 252.5, 1, 3, (-3, 252)),
    ],
)
def test_an_asymmetric_grid_holds_zero_exactly(low, high, scale, zero, ends):
    grid, first, last = asymmetric(low, high, DType.uint8)
    assert grid == Grid.of(DType.uint8, scale, zero)
    assert (first.item(), last.item()) == ends
    assert asymmetric(low, high, DType.int8)[0] == Grid.of(DType.int8, scale, zero - 128)


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(DType.int4, 0x3E124925), (DType.int8, 0x3C010204), (DType.int16, 0x38000100)],
)
def test_a_symmetric_scale_is_the_peak_over_the_highest_integer(dtype, bits):
    """1/7, 1/127 and 1/32767 repeat in binary every 3, 7 and 15 digits."""
    grid, *_ = symmetric(-1, 0.25, dtype)
    assert (grid.scale.view(np.uint32).item(), grid.zero_point.item()) == (bits, 0)


def test_the_least_scale_is_ones_unless_it_is_relative():
    assert asymmetric(0, 0, DType.uint8)[0] == Grid.of(DType.uint8, 1e-5)
    assert symmetric(0, 2**-40, DType.int8)[0] == Grid.of(DType.int8, 1e-5)
    assert symmetric(0, 2**-40, DType.int16)[0] == Grid.of(DType.int16, 1e-8)
    assert symmetric(0, 127 * 2**-40, DType.int8, relative=True)[0].scale == 2**-40


def near_ties(scale, steps):
    """The values at which one bit in an intermediate result changes the integer."""
    ties = ((np.array(steps) + 0.5) * float(scale)).astype(np.float32)
    return np.concatenate([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])


@pytest.mark.parametrize("peak", floats(0.3, 1.7, 93.1).tolist())
def test_symmetric_weights_are_multiplied_by_a_float32_inverse(peak):
    scale = single(Fraction(peak) / 127)
    values = np.append(near_ties(scale, range(-127, 127)), floats(peak))
    integers, grid, *_ = round_constant(values, DType.int8, None, centred=True)
    products = (single(Fraction(x) * single(1 / scale)) for x in values.tolist())
    assert grid.scale.item() == scale
    assert integers.tolist() == list(map(half_away, products))


@pytest.mark.parametrize(("low", "high"), floats((-0.3, 1.1), (-7.7, 0.9)).tolist())
def test_asymmetric_weights_are_counted_from_the_grids_low_end(low, high):
    step = (Fraction(high) - Fraction(low)) / 255
    zero = half_away(-Fraction(low) / step)
    values = np.clip(near_ties(step, range(-zero - 1, 256 - zero)), low, high)
    first, last, inverse = (
        single(-zero * step),
        single((255 - zero) * step),
        single(1 / single(step)),
    )
    clipped = (min(max(Fraction(x), first), last) for x in values.tolist())
    expected = [half_away(single(single(x - first) * inverse)) for x in clipped]
    integers, grid, *_ = round_constant(values, DType.uint8, None, centred=False)
    assert grid == Grid.of(DType.uint8, float(single(step)), zero)
    assert integers.tolist() == expected


def test_each_channel_gets_its_own_scale():
    values = floats((127, -0.25), (-2.5, 63.5))
    integers, grid, *_ = round_constant(values, DType.int8, 1, centred=True)
    assert grid == Grid.of(DType.int8, [1, 0.5], 0, axis=1)
    assert integers.tolist() == [[127, -1], [-3, 127]]


def test_values_saturate_on_a_grid_that_is_too_narrow():
    values = floats(-1e9, -0.25, 0.75, 1e9)
    assert round_onto(values, Grid.of(DType.int8, 0.5, 10)).tolist() == [-128, 9, 12, 127]
    assert round_onto(values, Grid.of(DType.int16, 0.5)).tolist() == [-32767, -1, 2, 32767]


@pytest.mark.parametrize(("data", "wide"), [(DType.int8, DType.int32), (DType.int16, DType.int64)])
def test_a_bias_has_the_product_of_the_scales(data, wide):
    weights = Grid.of(DType.int8, [0.25, 2])
    integers, grid = round_bias(floats(1.0625, -2.5), Grid.of(data, 0.5), weights)
    assert (integers.tolist(), grid) == ([9, -3], Grid.of(wide, [0.125, 1]))


@pytest.mark.parametrize("dtype", [DType.uint8, DType.int16])
def test_one_value_for_each_channel_is_stored_exactly(dtype):
    values = floats(0.1, -3.3, 0)
    integers, grid = exact_channels(values, dtype)
    assert np.array_equal(grid.real(integers), values) and grid.scale.min() > 0


def test_a_fixed_zero_point_is_given_for_uint8():
    assert fixed_grid({8: (0.5, 128)}, DType.uint8) == Grid.of(DType.uint8, 0.5, 128)
    assert fixed_grid({8: (0.5, 128)}, DType.int8) == Grid.of(DType.int8, 0.5, 0)


@pytest.mark.parametrize(("scale", "whole"), [(0.01, 1), (1.001, 1), (1.4, 2), (2.6, 3)])
def test_a_whole_scale_still_covers_the_range(scale, whole):
    assert whole_grid(Grid.of(DType.uint8, scale), (0, 255 * scale)).scale == whole
