"""Spells out, in a result, the operators that have no kernel in the type that they were given.

The steps between have 16 bits, on grids that follow from the formula, so they need no calibration.
An operator thus stays one layer for the solver, and stays whole wherever it has a kernel.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from pipeline.graph import DType, Grid, Operator, Tensor, constant
from pipeline.graph.arithmetic import activation_grid, fixed_grid, round_onto
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.graph.operator import Activation
from pipeline.graph.tensor import stored
from pipeline.rewrite.base import Changes, Rewrite, each_match
from pipeline.targets.litert.kernels import INT16, KERNELS

# GELU(x) = x * logistic(a * x + b * x**3), with (a, b) by the option `approximate`. The first
# pair is a fit, which is within 4e-4 of the exact function. The second is the tanh form itself.
_GELU = {
    False: (1.5976, 0.070566),
    True: (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
}
# Beyond this input, that factor is within one 16-bit step of 0 or 1.
_GELU_REACH = 4.0


def _wide(peak: float) -> Grid:
    return activation_grid((-peak, peak), DType.int16, relative=True)


def _peak(tensor: Tensor) -> float:
    return max(map(abs, tensor.grid.span)) if tensor.grid else math.inf


class _Steps(Builder):
    """Writes elementwise operators, in float or else in integers."""

    def step(
        self, code: str, *operands: Tensor | float, to: Tensor | Grid, relu6: bool = False
    ) -> Tensor:
        """Add an operator. `to` is its output, or the grid that an integer output gets."""
        integer = any(isinstance(x, Tensor) and x.is_quantized for x in operands)
        inputs = [x if isinstance(x, Tensor) else self._number(x, integer) for x in operands]
        made = self.map(code, *inputs, into=to if isinstance(to, Tensor) else None)
        op = self.operators.pop()
        if integer and isinstance(to, Grid):
            made = replace(made, dtype=to.dtype, grid=to)
        op = replace(op, outputs=(made,))
        op = op.with_options(fusedActivationFunction=int(Activation.RELU6)) if relu6 else op
        kernel = KERNELS.get(code, {}).get(INT16) if made.dtype is DType.int16 else None
        self.operators.append(kernel.adjust(op) if kernel and kernel.adjust else op)
        return made

    def _number(self, value: float, integer: bool) -> Tensor:
        real, grid = constant(f"{self.layer}/number_{len(self.operators)}", value), _wide(value)
        return stored(real, round_onto(real.values, grid), grid) if integer else real


def _gelu(b: _Steps, op: Operator) -> None:
    x, (linear, cubic) = op.operands[0], _GELU[bool(op.option("approximate"))]
    narrow, factor = x.dtype is DType.int8, cubic ** (1 / 3)
    reach, offset = factor * _GELU_REACH, linear / factor
    wide = b.step("QUANTIZE", x, to=_wide(_GELU_REACH)) if narrow else x
    scaled = b.step("MUL", wide, factor, to=_wide(reach))
    square = b.step("MUL", scaled, scaled, to=_wide(reach**2))
    slope = b.step("ADD", square, offset, to=_wide(reach**2 + offset))
    logit = b.step("MUL", scaled, slope, to=_wide(reach * (reach**2 + offset)))
    gate = b.step("LOGISTIC", logit, to=fixed_grid(KERNELS["LOGISTIC"][INT16].fixed, DType.int16))
    gate = b.step("QUANTIZE", gate, to=activation_grid((0, 1), x.dtype)) if narrow else gate
    b.step("MUL", x, gate, to=op.outputs[0])


def _hard_swish(b: _Steps, op: Operator) -> None:
    gate = b.step("ADD", x := op.operands[0], 3.0, to=_wide(6), relu6=True)
    b.step("MUL", x, b.step("MUL", gate, 1 / 6, to=_wide(1)), to=op.outputs[0])


def _squared_difference(b: _Steps, op: Operator) -> None:
    """The difference must not be so fine that the 16-bit SUB would have to scale it up."""
    peak = max(math.sqrt(_peak(op.outputs[0])), *(_peak(x) / 2**13 for x in op.operands))
    difference = b.step("SUB", *op.operands, to=_wide(peak))
    b.step("MUL", difference, difference, to=op.outputs[0])


_FORMULAS: dict[str, Callable[[_Steps, Operator], None]] = {
    "GELU": _gelu,
    "HARD_SWISH": _hard_swish,
    "SQUARED_DIFFERENCE": _squared_difference,
}


def expanding(**further: tuple[DType, ...]) -> Rewrite:
    """The rewrite that spells these operators out in int16, and some in further types."""

    @each_match
    def expand(_: Matcher, op: Operator) -> Changes:
        require(op.code in _FORMULAS)
        require(op.outputs[0].dtype in (DType.int16, *further.get(op.code, ())))
        _FORMULAS[op.code](steps := _Steps(op.layer), op)
        return {op: steps.operators}

    return expand
