"""Adapts an operator's constants and options to tensors whose axes have another order."""

from dataclasses import replace

import numpy as np

from pipeline.graph import Array, Operator, Tensor, Trait, constant

Order = tuple[int, ...]
"""For each axis of a transposed tensor, the axis of the original that it was."""

# The inputs that hold one entry for each axis, and those that hold the index of an axis.
_BY_AXIS = {
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD", "TILE"), (1,)),
    "SLICE": (1, 2),
    "STRIDED_SLICE": (1, 2, 3),
}
_AXIS = {"SPLIT": 0, "SPLIT_V": 2}
_MASKS = "beginMask", "endMask"


def inverse(order: Order) -> Order:
    return tuple(np.argsort(order).tolist())


def permuted(tensor: Tensor, order: Order) -> Tensor:
    """An activation with its axes in another order."""
    shape, signature = (
        x and tuple(x[i] for i in order) for x in (tensor.shape, tensor.shape_signature)
    )
    return replace(tensor, shape=shape or (), shape_signature=signature)


def reordered(op: Operator, order: Order) -> Operator | None:
    """The operator for activations in that order, or None if it needs its own order."""
    flowing = [tensor for tensor in op.operands if not tensor.is_constant]
    if not flowing or any(len(tensor.shape) != len(order) for tensor in flowing):
        return None
    if op.has(Trait.REDUCES) and op.operands[1].is_constant:
        axes = op.operands[1].values.reshape(-1) % len(order)
        left = [axis for axis in order if axis not in axes]
        fits = op.option("keepDims") or (left == sorted(left) and axes.size)
        return _with_values(op, {1: np.array(inverse(order))[axes]}) if fits else None
    if any(len(tensor.shape) != len(order) for tensor in op.outputs):
        return None
    if op.has(Trait.ELEMENTWISE) or op.code == "CONCATENATION":
        fixed = {i: t for i, t in enumerate(op.inputs) if t and t.is_constant and t.size > 1}
        op = _with_values(op, {i: _transposed(t.values, order) for i, t in fixed.items()})
        return op if op.has(Trait.ELEMENTWISE) else _with_axis(op, order)
    if len(flowing) > 1 or flowing[0] is not op.operands[op.code == "SPLIT"]:
        return None
    if (at := _AXIS.get(op.code)) is not None:
        return _with_values(op, {at: np.array(inverse(order))[op.operands[at].values]})
    tables = {index: op.operands[index].values for index in _BY_AXIS.get(op.code, ())}
    if not tables or any(len(table) != len(order) for table in tables.values()):
        return None
    if any(map(op.option, ("ellipsisMask", "newAxisMask", "shrinkAxisMask"))):
        return None
    if masks := {name: mask for name in _MASKS if (mask := op.option(name))}:
        op = op.with_options(**{name: _bits(mask, order) for name, mask in masks.items()})
    return _with_values(op, {index: table[list(order)] for index, table in tables.items()})


def _with_axis(op: Operator, order: Order) -> Operator | None:
    return op.with_options(axis=inverse(order)[op.option("axis", 0)]) if op.options else None


def _with_values(op: Operator, values: dict[int, Array]) -> Operator:
    old = op.operands
    return op.with_inputs({i: constant(old[i].name, x, old[i].dtype) for i, x in values.items()})


def _transposed(values: Array, order: Order) -> Array:
    return values.reshape((1,) * (len(order) - values.ndim) + values.shape).transpose(order).copy()


def _bits(mask: int, order: Order) -> int:
    return sum((mask >> old & 1) << new for new, old in enumerate(order))
