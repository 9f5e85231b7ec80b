"""Removes the TRANSPOSEs that converters leave around each channels-first operator."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pipeline.graph import DType, Graph, Operator, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.rewrite.axes import Order, inverse, permuted, reordered
from pipeline.rewrite.base import Changes, bypassed, each_graph, each_match, released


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


@each_graph
def change_layouts(graph: Graph) -> Graph:
    """TRANSPOSEs -> operators that work in any layout -> TRANSPOSEs back     =>     those operators

    Each connected region of such operators takes another layout if fewer elements are then moved.
    It gets new TRANSPOSEs all round, which `merge_transposes` cancels against the old ones.
    """
    for order in sorted(set(filter(None, map(_order, graph.operators)))):
        changes: dict[Operator, list[Operator]] = {}
        for region in _regions(graph, order):
            changes |= _turned(graph, region, order) if _saving(graph, region, order) > 0 else {}
        if changes:
            return graph.replacing(changes)
    return graph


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
            for tensor in _laid_out((*op.inputs, *op.outputs), order):
                for other in (graph.producer.get(tensor), *graph.consumers[tensor]):
                    if other and other in turned:
                        region[other] = turned.pop(other)
                        pending.append(other)
        yield region


def _saving(graph: Graph, region: dict[Operator, Operator], order: Order) -> int:
    """How many elements fewer are moved if a region takes an order."""

    def moved(tensor: Tensor, by: Order) -> int:
        # Where two places are as good, one behind a layer keeps a batch norm from folding.
        behind_layer = tensor in graph.producer and graph.producer[tensor].has_weights
        return (
            0
            if _is_identity(by)
            else 1 + behind_layer + tensor.size * (not _moves_nothing(tensor, by))
        )

    saving, back = 0, inverse(order)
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
