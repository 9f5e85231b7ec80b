"""Computes, once, what depends on constants alone."""

from functools import partial

from pipeline.analysis.control_flow import feeding
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.graph import DType, Graph, Model, Operator, Tensor, constant
from pipeline.rewrite.base import each_graph

# A folded tensor may have this many elements more than the constants that it came from.
_MOST_GROWTH = 1024


def fold_constants(model: Model) -> Model:
    """constant -> operators -> reader     =>     constant -> reader"""
    return each_graph(partial(_folded, model))(model)


def _folded(model: Model, graph: Graph) -> Graph:
    folded: dict[Tensor, Operator] = {}
    for op in graph.operators:
        if _is_pure(op, graph) and all(t.is_constant or t in folded for t in op.operands):
            folded |= dict.fromkeys(op.outputs, op)
    operators = dict.fromkeys(folded.values())
    readers = [op for t in folded for op in graph.consumers[t] if op not in operators]
    wanted = tuple(dict.fromkeys(t for op in readers for t in op.operands if t in folded))
    if not wanted:
        return graph
    try:
        results = Session.simulating(model, Graph((), wanted, tuple(operators))).run([])
    except UserError:
        return graph  # A model with recorded ranges may hold operators that LiteRT lacks.
    constants = {t: constant(t.name, x, t.dtype) for t, x in zip(wanted, results, strict=True)}
    changes: dict[Operator, list[Operator]] = {op: [] for op in operators}
    for op in readers:
        gone = set().union(*(feeding(graph, t) for t in op.operands if t in folded))
        changes[op] = [
            op.rewired(constants).standing_for(op, *filter(gone.__contains__, operators))
        ]
    return graph.replacing(changes)


def _is_pure(op: Operator, graph: Graph) -> bool:
    """Whether an operator's outputs follow from its inputs alone, and are worth storing."""
    tensors = *op.operands, *op.outputs
    if op.info.inputs is None or op.subgraphs or not op.outputs:
        return False
    if any(
        t.is_quantized or t.is_variable or t.is_dynamic or t.dtype is DType.other for t in tensors
    ):
        return False
    growth = sum(t.size for t in op.outputs) - sum(t.size for t in op.operands)
    return growth <= _MOST_GROWTH and set(graph.outputs).isdisjoint(op.outputs)
