"""Cancels pairs of TRANSPOSE, which converters leave around each channels-first operator."""

import numpy as np

from pipeline.graph import Array, DType, Operator, Tensor, Trait, constant
from pipeline.graph.match import Matcher, require
from pipeline.rewrite.base import Changes, each_match


@each_match
def cancel_transposes(match: Matcher, op: Operator) -> Changes:
    """TRANSPOSE -> elementwise operators -> TRANSPOSE back     =>     elementwise operators

    Two that follow each other directly, and do not cancel, become one.
    """
    require(op.code == "TRANSPOSE")
    back, between, first = _permutation(op), list[Operator](), match.producer(op.operands[0])
    while first.has(Trait.ELEMENTWISE):
        match.sole_reader(first.outputs[0])
        between.insert(0, first)
        flowing = {tensor for tensor in first.operands if not tensor.is_constant}
        require(len(flowing) == 1)
        first = match.producer(flowing.pop())
    require(first.code == "TRANSPOSE")
    whole, x = _permutation(first)[back], first.operands[0]
    # The first one stays if something else reads it, and no other match may then change it.
    dropped: Changes = {first: [] if match.graph.sole_consumer(first.outputs[0]) else [first]}
    cancels = np.array_equal(whole, np.arange(len(whole)))
    if not between:
        if cancels and op.outputs[0] not in match.graph.outputs:
            readers = match.graph.consumers[op.outputs[0]]
            return {**dropped, op: [], **{r: [r.rewired({op.outputs[0]: x})] for r in readers}}
        order = constant(op.operands[1].name, whole, DType.int32)
        return {**dropped, op: [op.with_inputs({0: x, 1: order})]}
    require(cancels and all(other.outputs[0].shape == first.outputs[0].shape for other in between))
    moved = {first.outputs[0]: x}
    for other in between:
        moved |= {t: _permuted(t, back) for t in other.operands if t.is_constant and t.size > 1}
        moved[other.outputs[0]] = op.outputs[0].like(other.name, other.outputs[0].dtype)
    moved[between[-1].outputs[0]] = op.outputs[0]
    return {**dropped, op: [], **{other: [other.rewired(moved)] for other in between}}


def _permutation(op: Operator) -> Array:
    require(op.operands[1].is_constant)
    return op.operands[1].values.reshape(-1) % max(len(op.operands[0].shape), 1)


def _permuted(tensor: Tensor, order: Array) -> Tensor:
    values = tensor.values.reshape((1,) * (len(order) - len(tensor.shape)) + tensor.shape)
    return constant(tensor.name, values.transpose(order).copy(), tensor.dtype)
