"""Makes a normalization scale each row before it squares it.

    r = RSQRT(MEAN(c * c) + eps)     =>     k = 1 / (MAX |c| + floor)
                                            r = k * RSQRT(MEAN((k c) * (k c)) + eps k k)

That is the same function for any positive k, so the error of k cancels. But the squares now lie
between 0 and 1 in every row, where those of one huge row left the other rows' under a step.
"""

import math
from dataclasses import dataclass, replace

from pipeline.graph import Graph, Operator, Range, Tensor, Trait
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, matches, require, with_constant

_ROOTS = "RSQRT", "SQRT"
# The floor under a row's peak is this share of the largest one. It bounds k on a row of zeros.
_FLOOR = 1 / 256


@dataclass(frozen=True)
class Norm:
    """The operators of a normalization, from its square to its root."""

    chain: list[Operator]
    axes: list[int]
    epsilon: float

    @property
    def square(self) -> Operator:
        return self.chain[0]

    @property
    def reduction(self) -> Operator:
        return self.chain[1]

    @property
    def root(self) -> Operator:
        return self.chain[-1]


def norms_of(graph: Graph) -> list[Norm]:
    return list(matches(graph, _norm))


def is_square(op: Operator) -> bool:
    if op.code == "POW":
        return op.operands[1].is_constant and bool((op.operands[1].values == 2).all())
    twice = op.code == "MUL" and len(set(op.operands)) == 1
    return twice or op.code in ("SQUARE", "SQUARED_DIFFERENCE")


def _norm(match: Matcher, square: Operator) -> Norm:
    require(is_square(square) and square.outputs[0].is_float)
    chain, epsilon = [square, match.sole_reader(square.outputs[0], "MEAN", "SUM")], 0.0
    require(chain[1].operands[1].is_constant and (rank := len(square.outputs[0].shape)))
    while chain[-1].code not in _ROOTS:
        chain.append(op := match.sole_reader(chain[-1].outputs[0]))
        if op.code == "ADD":
            require(with_constant(op)[1].size == 1 and not op.activation)
            epsilon += with_constant(op)[1].values.item()
        else:
            require(op.has(Trait.RESHAPES) or op.code in _ROOTS)
    require(epsilon >= 0 and (chain[-1].outputs[0].shape_signature or ()).count(-1) <= 1)
    return Norm(chain, sorted({int(x) % rank for x in chain[1].operands[1].values.flat}), epsilon)


def scaled(norm: Norm, spans: dict[Tensor, Range]) -> tuple[list[Operator], dict[Tensor, float]]:
    """Return the operators that take a norm's place, and bounds for those that empty rows spoil."""
    b, made = Builder(norm.square.layer), norm.root.outputs[0]
    c = norm.square.operands[0]
    if norm.square.code == "SQUARED_DIFFERENCE":
        c = b.map("SUB", *norm.square.operands)
    floor = _FLOOR * math.sqrt(spans[norm.square.outputs[0]][1])
    peak = b.reduce("REDUCE_MAX", b.map("ABS", c), norm.axes, keep=True)
    half = b.map("RSQRT", b.map("ADD", peak, floor))  # More runtimes have this than have DIV.
    k = b.map("MUL", half, half)
    unit = b.map("MUL", c, k)
    power = b.reduce(norm.reduction.code, b.map("MUL", unit, unit), norm.axes, keep=True)
    if norm.epsilon:
        small = b.map("MUL", k, math.sqrt(norm.epsilon))
        power = b.map("ADD", power, b.map("MUL", small, small))
    root = b.map(norm.root.code, power)
    into = made if made.shape == root.shape else None
    result = b.map("MUL" if norm.root.code == "RSQRT" else "DIV", root, k, into=into)
    if not into:
        b.reshape(result, made.shape_signature or made.shape, into=made)
    # A target may have no wide kernel for a root, so the roots stay a layer of their own.
    operators = [
        replace(op, layer=norm.root.layer) if op.code in _ROOTS else op for op in b.operators
    ]
    # Calibration leaves empty rows out of the result's range, and so they are left out of this.
    return operators, {root: math.sqrt(c.size / root.size) + floor * spans[made][1]}
