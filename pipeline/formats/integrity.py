"""Checks that a parsed model is whole, so that a damaged one never reaches LiteRT."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from pipeline.errors import UserError, some
from pipeline.formats import limits
from pipeline.formats.operators import operator_fault
from pipeline.formats.sparsity import positions
from pipeline.graph import Graph, Model, Operator, Tensor
from pipeline.ordering import stable_order

Item = TypeVar("Item")


def corrupt(fault: str) -> UserError:
    return UserError(f"the file is corrupt: {fault}. Export it again.")


def pick(items: Sequence[Item], index: int, what: str) -> Item:
    if not 0 <= index < len(items):
        raise corrupt(f"{what} {index} is out of range (of {len(items)})")
    return items[index]


def check_model(model: Model) -> Model:
    """The same model, with its operators in an order in which they can run."""
    _check_sizes(model)
    for op in model.operators:
        if fault := operator_fault(op):
            raise corrupt(f"{op} {fault}")
    if not model.graphs[0].outputs:
        raise corrupt("the model has no output")
    _check_calls(model)
    graphs = tuple(map(_in_order, model.graphs))
    return model if graphs == model.graphs else model.with_graphs(graphs)


def _check_sizes(model: Model) -> None:
    """Of what a run must hold in memory: activations, and sparse constants once they are dense."""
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
        passed = op.sources[op.code == "IF" :]
        returned = 1 if index == op.option("condSubgraphIndex") else len(op.outputs)
        found = len(callee.inputs), len(callee.outputs)
        if found != (len(passed), returned) or (op.code == "WHILE" and found[0] != len(op.outputs)):
            raise corrupt(
                f"{op} passes {len(passed)} tensors and takes {returned}, "
                f"but subgraph {index} has {found[0]} inputs and {found[1]} outputs"
            )


def _is_given(tensor: Tensor) -> bool:
    return tensor.is_constant or tensor.is_variable


def _in_order(graph: Graph) -> Graph:
    made: set[Tensor] = set()
    ordered, ready = True, set(graph.inputs)
    for tensor in (*graph.inputs, *(t for op in graph.operators for t in op.outputs)):
        if tensor in made and not tensor.is_variable:
            raise corrupt(f"tensor {tensor.name!r} has two producers")
        made.add(tensor)
    for op in graph.operators:
        for at, tensor in enumerate(op.sources):
            if tensor in ready or _is_given(tensor):
                continue
            if tensor in made:
                ordered = False
            # RESHAPE takes its shape from the options unless that input is a vector.
            elif (op.code, at) != ("RESHAPE", 1) or len(tensor.shape) == 1:
                raise corrupt(f"{op} reads {tensor.name!r}, which has no data and no producer")
        ready.update(op.outputs)
    for tensor in graph.outputs:
        if tensor not in made and not _is_given(tensor):
            raise corrupt(f"the output {tensor.name!r} has no data and no producer")
    return graph if ordered else _sorted(graph)


def _sorted(graph: Graph) -> Graph:
    """As near to the file's order as can be, since that is the order of side effects."""
    maker = {t: op for t, op in graph.producer.items() if not t.is_variable}
    before = {op: [maker[t] for t in op.sources if t in maker] for op in graph.operators}
    try:
        return graph.with_operators(stable_order(before))
    except CycleError as error:
        raise corrupt(f"the graph has a cycle: {some(error.args[1])}") from error
