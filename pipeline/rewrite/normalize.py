"""Rewrites the forms that files use for float models into plain ones."""

from pipeline.graph import Graph, Model, Operator, Trait
from pipeline.rewrite.base import each_graph, rewritten
from pipeline.rewrite.constants import Folder
from pipeline.rewrite.fake_quant import pairs_to_fake_quant
from pipeline.rewrite.mediapipe import builtin_operators
from pipeline.rewrite.shapes import with_fresh_shapes


def normalize(model: Model) -> Model:
    folder = Folder(model.format)
    return rewritten(
        model,
        builtin_operators,  # First, so that the weights of what it makes are folded too.
        *map(each_graph, (folder.decoded, folder.without_hybrids, folder.with_direct_weights)),
        pairs_to_fake_quant,
        drop_dead_operators,  # Folding leaves some.
        each_graph(with_fresh_shapes),
    )


def _has_side_effects(op: Operator) -> bool:
    stateful = any(tensor.is_variable for tensor in (*op.operands, *op.outputs))
    return stateful or op.has(Trait.SIDE_EFFECT) or not op.outputs or bool(op.subgraphs)


@each_graph
def drop_dead_operators(graph: Graph) -> Graph:
    needed, kept = set(graph.outputs), []
    for op in reversed(graph.operators):
        if not needed.isdisjoint(op.outputs) or _has_side_effects(op):
            kept.append(op)
            needed.update(op.operands)
    return graph if len(kept) == len(graph.operators) else graph.with_operators(reversed(kept))
