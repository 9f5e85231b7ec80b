"""Mends stored shapes, which runtimes never read, and removes needless RESHAPEs."""

import math
from dataclasses import replace

import numpy as np

from pipeline.graph import Graph, Operator, Tensor
from pipeline.graph.match import Matcher, require
from pipeline.rewrite.base import Changes, bypassed, each_match, released


def with_fresh_shapes(graph: Graph) -> Graph:
    """A dynamic size stored as 0 becomes 1, and RESHAPE of a static input gets its static shape."""
    fresh: dict[Tensor, Tensor] = {}
    for tensor in graph.activations:
        op = graph.producer.get(tensor)
        if op and op.code == "RESHAPE":
            shape = _reshaped(op, fresh.get(op.operands[0], op.operands[0]))
            if shape is not None and shape != tensor.shape:
                fresh[tensor] = replace(tensor, shape=shape, shape_signature=None)
                continue
        if 0 in tensor.shape and tensor.shape_signature:
            sizes = zip(tensor.shape, tensor.shape_signature, strict=True)
            fresh[tensor] = replace(tensor, shape=tuple(size or int(s < 0) for size, s in sizes))
    return graph.rewired(fresh) if fresh else graph


def _reshaped(op: Operator, x: Tensor) -> tuple[int, ...] | None:
    """The output's shape, where the file is enough to know it."""
    given = op.input(1)
    wanted = given.data if given else op.option("newShape")
    if x.is_dynamic or wanted is None or getattr(wanted, "ndim", 1) != 1:
        return None
    sizes = [int(size) for size in wanted]
    rest = x.size // max(abs(math.prod(sizes)), 1)
    shape = tuple(rest if size == -1 else size for size in sizes)
    return shape if math.prod(shape) == x.size and min(shape, default=0) > 0 else None


@each_match
def merge_reshapes(match: Matcher, op: Operator) -> Changes:
    """RESHAPE -> RESHAPE     =>     one, or none if the shape ends as it began"""
    require(op.code == "RESHAPE" and all(tensor.is_constant for tensor in op.operands[1:]))
    x, made, first = op.operands[0], op.outputs[0], match.graph.producer.get(op.operands[0])
    sizes, dropped = made.shape_signature or made.shape, {}
    require(sizes.count(-1) <= 1 and made.size == x.size > 0)
    if first and first.code == "RESHAPE" and all(t.is_constant for t in first.operands[1:]):
        x, dropped = first.operands[0], dict(released(match, first))
    require(x.grid == made.grid and x.is_dynamic == made.is_dynamic)
    if (x.shape_signature or x.shape) == sizes and made not in match.graph.outputs:
        return {**dropped, **bypassed(match, op, x)}
    # In Circle, a 0 in the shape stands for a size of the input.
    require(dropped and op.input(1) and op.operands[1].values.all())
    return {**dropped, op: [op.with_inputs({0: x})]}


@each_match
def share_reshapes(match: Matcher, op: Operator) -> Changes:
    """Two RESHAPEs of one tensor to one shape     =>     the first"""
    require(op.code == "RESHAPE" and op.input(1) and op.operands[1].is_constant)
    first = next(
        other
        for other in match.graph.consumers[op.operands[0]]
        if other.code == "RESHAPE"
        and other.input(1)
        and other.outputs[0].grid == op.outputs[0].grid
        if np.array_equal(np.asarray(other.operands[1].data), op.operands[1].values)
    )
    require(first is not op)
    return bypassed(match, op, first.outputs[0])
