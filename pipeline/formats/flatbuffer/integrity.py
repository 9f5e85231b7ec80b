"""Checks that a parsed model is whole, so that a damaged one never reaches LiteRT."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from pipeline.errors import UserError, some
from pipeline.formats.flatbuffer import limits
from pipeline.formats.flatbuffer.sparsity import positions
from pipeline.graph import Graph, Model, Operator
from pipeline.graph.validation import MalformedGraph, checked

Item = TypeVar("Item")


def corrupt(fault: str) -> UserError:
    return UserError(f"the file is corrupt: {fault}. Export it again.")


def pick(items: Sequence[Item], index: int, what: str) -> Item:
    if not 0 <= index < len(items):
        raise corrupt(f"{what} {index} is out of range (of {len(items)})")
    return items[index]


def check_model(model: Model) -> Model:
    """Return the same model, with its operators in an order in which they can run."""
    _check_sizes(model)
    if not model.graphs[0].outputs:
        raise corrupt("the model has no output")
    try:
        graphs = tuple(map(checked, model.graphs))
    except MalformedGraph as error:
        raise corrupt(str(error)) from error
    _check_calls(model)
    return model if graphs == model.graphs else model.with_graphs(graphs)


def _check_sizes(model: Model) -> None:
    """Limit what a run must hold in memory: activations, and sparse constants once dense."""
    total = 0
    for tensor in model.tensors:
        if not tensor.is_constant or tensor.is_sparse:
            total += (size := tensor.size) * tensor.dtype.numpy.itemsize
            if size > limits.MAX_ACTIVATION_ELEMENTS:
                limits.check_limit(f"the size of {tensor}", size, limits.MAX_ACTIVATION_ELEMENTS)
    limits.check_limit("the activations' size in bytes", total, limits.MAX_ACTIVATION_BYTES)
    for tensor in model.tensors:
        try:
            if tensor.is_sparse:
                positions(tensor)
        except ValueError as error:
            raise corrupt(f"the sparse tensor {tensor.name!r} has {error}") from error


def _check_calls(model: Model) -> None:
    calls: dict[int, set[int]] = {index: set() for index in range(len(model.graphs))}
    for caller, graph in enumerate(model.graphs):
        for op in graph.operators:
            for index in op.subgraphs:
                _check_call(op, index, pick(model.graphs, index, f"{op}'s subgraph"))
                calls[caller].add(index)
    depth: dict[int, int] = {}
    try:
        for index in TopologicalSorter(calls).static_order():
            depth[index] = max((depth[callee] + 1 for callee in calls[index]), default=0)
    except CycleError as error:
        raise corrupt(f"subgraphs call one another in a cycle: {some(error.args[1])}") from error
    limits.check_limit("the nesting of subgraphs", max(depth.values()), limits.MAX_NESTING)


def _check_call(op: Operator, index: int, callee: Graph) -> None:
    if index == 0:
        raise corrupt(f"{op} calls the main graph, which makes a cycle")
    if op.code in ("IF", "WHILE"):
        passed = op.operands[op.code == "IF" :]
        returned = 1 if index == op.option("condSubgraphIndex") else len(op.outputs)
        counts = len(callee.inputs), len(callee.outputs)
        if counts != (len(passed), returned) or (
            op.code == "WHILE" and counts[0] != len(op.outputs)
        ):
            raise corrupt(
                f"{op} passes {len(passed)} tensors and takes {returned}, "
                f"but subgraph {index} has {counts[0]} inputs and {counts[1]} outputs"
            )
