"""Removes the TRANSPOSEs that converters leave around each channels-first operator."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pipeline.graph import DType, Graph, Model, Operator, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.rewrite.axes import Order, inverse, permuted, reordered
from pipeline.rewrite.base import (
    Changes,
    bypassed,
    each_graph,
    each_match,
    released,
    rewritten,
    until_settled,
)
from pipeline.rewrite.normalize import drop_dead_operators


@each_match
def merge_transposes(match: Matcher, op: Operator) -> Changes:
    """TRANSPOSE -> TRANSPOSE     =>     one, or none if they cancel"""
    require(order := _order(op))
    x, first = op.operands[0], match.graph.producer.get(op.operands[0])
    dropped: Changes = {}
    if first and (before := _order(first)):
        x, order = first.operands[0], _composed(before, order)
        dropped = released(match, first)
    if _is_identity(order) and op.outputs[0] not in match.graph.outputs:
        return {**dropped, **bypassed(match, op, x)}
    require(dropped)
    return {**dropped, op: [op.with_inputs({0: x, 1: constant("order", order, DType.int32)})]}


@each_match
def transposes_to_reshapes(_: Matcher, op: Operator) -> Changes:
    """TRANSPOSE that moves only axes of size 1     =>     RESHAPE"""
    require((order := _order(op)) and _moves_nothing(op.operands[0], order))
    sizes = op.outputs[0].shape_signature or op.outputs[0].shape
    require(sizes.count(-1) <= 1)
    (b := Builder(op.layer)).reshape(op.operands[0], sizes, into=op.outputs[0])
    return {op: b.operators}


def fewer_transposes(model: Model) -> Model:
    """Merge TRANSPOSEs and change layouts, for as long as fewer elements are then moved."""
    merge = until_settled(merge_transposes), drop_dead_operators
    model = rewritten(model, *merge)
    while _all_moved(changed := rewritten(model, _change_layouts, *merge)) < _all_moved(model):
        model = changed
    return model


@each_graph
def _change_layouts(graph: Graph) -> Graph:
    """TRANSPOSEs -> operators that work in any layout -> TRANSPOSEs back     =>     those operators

    Each connected region of such operators takes another layout if fewer elements are then moved.
    It gets new TRANSPOSEs all round, which `merge_transposes` cancels against the old ones.
    """
    for order in sorted(set(filter(None, map(_order, graph.operators)))):
        changes: dict[Operator, list[Operator]] = {}
        borders: set[Operator] = set()
        for region in _regions(graph, order):
            around = _around(graph, region, order).keys() - region.keys()
            # Two regions must not both count on the end of a TRANSPOSE between them.
            if _saving(graph, region, order) > 0 and borders.isdisjoint(around):
                changes |= _turned(graph, region, order)
                borders.update(filter(_order, around))
        if changes:
            return graph.replacing(changes)
    return graph


def _moved(graph: Graph, tensor: Tensor, order: Order) -> int:
    """What a TRANSPOSE costs. One behind a layer costs more, as no batch norm can fold past it."""
    behind_layer = tensor in graph.producer and graph.producer[tensor].has_weights
    elements = 0 if _moves_nothing(tensor, order) else tensor.size
    return 0 if _is_identity(order) else 1 + behind_layer + elements


def _all_moved(model: Model) -> int:
    transposes = ((graph, op) for graph in model.graphs for op in filter(_order, graph.operators))
    return sum(_moved(graph, op.operands[0], _order(op)) for graph, op in transposes)


def _around(graph: Graph, operators: Iterable[Operator], order: Order) -> dict[Operator, None]:
    """The operators that share a tensor of an order's rank with these."""
    tensors = (t for op in operators for t in _laid_out((*op.inputs, *op.outputs), order))
    near = (other for t in tensors for other in (graph.producer.get(t), *graph.consumers[t]))
    return dict.fromkeys(filter(None, near))


def _order(op: Operator) -> Order:
    """A TRANSPOSE's constant order of axes. It is empty for any other operator."""
    if op.code != "TRANSPOSE" or not op.operands[1].is_constant or not op.operands[0].shape:
        return ()
    return tuple((op.operands[1].values.reshape(-1) % len(op.operands[0].shape)).tolist())


def _composed(first: Order, second: Order) -> Order:
    return tuple(first[axis] for axis in second)


def _is_identity(order: Order) -> bool:
    return order == tuple(range(len(order)))


def _moves_nothing(tensor: Tensor, order: Order) -> bool:
    long = [axis for axis in order if (tensor.shape_signature or tensor.shape)[axis] != 1]
    return long == sorted(long)


def _laid_out(tensors: tuple[Tensor | None, ...], order: Order) -> list[Tensor]:
    """The activations among some tensors that have the rank of an order."""
    return [t for t in tensors if t and not t.is_constant and len(t.shape) == len(order)]


def _regions(graph: Graph, order: Order) -> Iterator[dict[Operator, Operator]]:
    """The connected sets of operators that can take an order, each with its form in that order."""
    turned = {op: new for op in graph.operators if (new := reordered(op, order))}
    while turned:
        region = dict([turned.popitem()])
        pending = [*region]
        for op in pending:
            for other in filter(turned.__contains__, _around(graph, [op], order)):
                region[other] = turned.pop(other)
                pending.append(other)
        yield region


def _saving(graph: Graph, region: dict[Operator, Operator], order: Order) -> int:
    """How many elements fewer are moved if a region takes an order."""

    saving, back, moved = 0, inverse(order), partial(_moved, graph)
    for tensor in dict.fromkeys(
        t for op in region for t in _laid_out((*op.inputs, *op.outputs), order)
    ):
        maker, turned = graph.producer.get(tensor), permuted(tensor, order)
        outside = [_order(op) for op in graph.consumers[tensor] if op not in region]
        outside += [()] * (tensor in graph.outputs)
        if maker in region:
            saving -= moved(turned, back) * (() in outside)
            for after in filter(None, outside):
                saving += moved(tensor, after) - moved(turned, _composed(back, after))
        elif maker and (before := _order(maker)):
            source = maker.operands[0]
            saving += moved(source, before) * (not outside) - moved(
                source, _composed(before, order)
            )
        else:
            saving -= moved(tensor, order)
    return saving


def _turned(
    graph: Graph, region: dict[Operator, Operator], order: Order
) -> dict[Operator, list[Operator]]:
    """The region's operators in the other order, with a TRANSPOSE at each way in and out."""
    changes, forms = {}, dict[Tensor, Tensor]()
    for op in filter(region.__contains__, graph.operators):
        before, after = Builder(op.layer), Builder(op.layer)
        for tensor in _laid_out(op.inputs, order):
            if tensor not in forms:
                forms[tensor] = replace(permuted(tensor, order), name=f"{tensor.name}/transposed")
                before.add("TRANSPOSE", [tensor, _ints(order)], forms[tensor])
        for tensor in _laid_out(op.outputs, order):
            forms[tensor] = permuted(tensor, order)
            outside = [reader for reader in graph.consumers[tensor] if reader not in region]
            if tensor in graph.outputs or not all(map(_order, outside)):
                forms[tensor] = replace(forms[tensor], name=f"{tensor.name}/transposed")
            if outside or tensor in graph.outputs:
                after.add("TRANSPOSE", [forms[tensor], _ints(inverse(order))], tensor)
        changes[op] = [*before.operators, region[op].rewired(forms), *after.operators]
    return changes


def _ints(order: Order) -> Tensor:
    return constant("order", np.array(order), DType.int32)
