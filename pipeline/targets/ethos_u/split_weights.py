"""Runs 16-bit weights on an NPU that has only 8-bit ones, as the sum of two terms.

    CONV(w)     =>     CONV(w in 8 bits) -+
                                          ADD
                       CONV(the rest)    -+

That takes over twice the cycles, and is for the few layers whose rows 8 bits cannot hold.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.graph import Array, DType, Grid, Operator, Options, Tensor
from pipeline.graph.arithmetic import round_bias, round_onto
from pipeline.graph.match import Matcher, require
from pipeline.graph.tensor import stored
from pipeline.rewrite.base import Changes, each_match
from pipeline.targets.litert import limits
from pipeline.targets.litert.kernels import INT16

SPLIT = INT16._replace(weights=DType.int16, split=True)
# A step of the first term is this many steps of the weights.
_COARSE = DType.int16.limits[1] / DType.int8.limits[1]
# The second term spans half of that step to each side.
_FINE = _COARSE / 2 / DType.int8.limits[1]


def finest_sum(scales: Sequence[float], bits: int) -> float:
    return _COARSE * limits.product(scales, bits)


@each_match
def split_weights(_: Matcher, op: Operator) -> Changes:
    require(op.layout and op.weights.dtype is DType.int16)
    given, real, bias, y = op.weights.grid, op.weights.values, op.bias, op.outputs[0]
    assert given and bias and y.grid

    def term(name: str, values: Array, offsets: Array, step: float) -> Operator:
        assert given and y.grid and op.data_input.grid
        grid = Grid.of(DType.int8, given.scale * step, 0, given.axis)
        weights = stored(_named(op.weights, name), round_onto(values, grid), grid)
        added = stored(_named(bias, name), *round_bias(offsets, op.data_input.grid, grid))
        # A term may pass the limit at which the sum saturates.
        made = y.like(f"{y.name}/{name}", y.dtype, Grid.of(y.dtype, 2 * y.grid.scale))
        plain = op.with_options(fusedActivationFunction=0) if op.options else op
        return replace(plain.with_weights(weights, added), outputs=(made,))

    first = term("high", real, bias.values, _COARSE)
    second = term("low", real - first.weights.values, np.zeros(bias.shape), _FINE)
    fields = {"fusedActivationFunction": int(op.activation), "potScaleInt16": False}
    inputs = *first.outputs, *second.outputs
    return {
        op: [first, second, Operator("ADD", inputs, (y,), Options("AddOptions", fields), op.layer)]
    }


def _named(tensor: Tensor, suffix: str) -> Tensor:
    return replace(tensor, name=f"{tensor.name}/{suffix}")
