"""Rewrites the forms that files use for float models into plain ones.

Each pass returns the very graph that it was given when it finds nothing to do.
"""

from pipeline.graph import Graph, Model, Operator
from stages.load.constants import Folder
from stages.load.mediapipe import with_builtin_operators
from stages.load.shapes import with_fresh_shapes

# They act on a variable or a table that is none of their outputs, or they may.
_SIDE_EFFECTS = ("ASSIGN_VARIABLE", "HASHTABLE_IMPORT", "CUSTOM", "DELEGATE")


def normalize(model: Model) -> Model:
    folder = Folder(model.format)
    passes = (
        with_builtin_operators,  # First, so that the weights of what it makes are folded too.
        folder.decoded,
        folder.without_hybrids,
        folder.with_direct_weights,
        _without_dead_operators,  # Folding leaves some.
        with_fresh_shapes,
    )
    graphs = model.graphs
    for rewrite in passes:
        graphs = tuple(map(rewrite, graphs))
    return model if graphs == model.graphs else model.with_graphs(graphs)


def _has_side_effects(op: Operator) -> bool:
    stateful = any(tensor.is_variable for tensor in (*op.sources, *op.outputs))
    return stateful or op.code in _SIDE_EFFECTS or not op.outputs or bool(op.subgraphs)


def _without_dead_operators(graph: Graph) -> Graph:
    needed, kept = set(graph.outputs), []
    for op in reversed(graph.operators):
        if not needed.isdisjoint(op.outputs) or _has_side_effects(op):
            kept.append(op)
            needed.update(op.sources)
    return graph if len(kept) == len(graph.operators) else graph.with_operators(reversed(kept))
