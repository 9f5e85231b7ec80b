"""Puts the body of each StableHLO composite in its place, so that it is quantized like the rest."""

from dataclasses import replace

from pipeline.errors import UserError
from pipeline.graph import Graph, Model, Operator
from pipeline.graph.builder import Builder
from pipeline.graph.ops import COMPOSITE


def inline_composites(model: Model) -> Model:
    """A body that nothing else calls is dropped, and the other graphs are renumbered."""
    bodies = {i for op in model.operators if op.code == COMPOSITE for i in op.subgraphs}
    if not bodies:
        return model
    graphs = [_inlined(model, graph) for graph in model.graphs]
    called = {i for graph in graphs for op in graph.operators for i in op.subgraphs}
    unused = bodies - called - set(model.entries)
    numbers = {old: new for new, old in enumerate(sorted(set(range(len(graphs))) - unused))}

    def renumbered(op: Operator) -> Operator:
        return op.with_options(**{key: numbers[i] for key, i in op.subgraph_options.items()})

    kept = model.with_graphs(graphs[old] for old in numbers)
    kept = kept.replacing({op: [renumbered(op)] for op in kept.operators if op.subgraphs})
    signatures = tuple(replace(entry, graph=numbers[entry.graph]) for entry in model.signatures)
    return replace(kept, signatures=signatures)


def _inlined(model: Model, graph: Graph) -> Graph:
    calls = (op for op in graph.operators if op.code == COMPOSITE)
    return graph.replacing(
        {op: _body(op, _inlined(model, model.graphs[op.subgraphs[0]])) for op in calls}
    )


def _body(call: Operator, body: Graph) -> list[Operator]:
    """A copy of a body's operators, between the inputs and the outputs of one call of it."""
    if (len(call.operands), len(call.outputs)) != (len(body.inputs), len(body.outputs)):
        raise UserError(f"The model is corrupt: {call} does not fit its body. Export it again.")
    tensors = {t: replace(t, name=f"{call.layer}/{t.name}") for t in body.producer}
    tensors |= zip(body.inputs, call.operands, strict=True)
    copies = Builder(call.layer)
    for inner, outer in zip(body.outputs, call.outputs, strict=True):
        if inner in body.producer and tensors[inner] not in call.outputs:
            tensors[inner] = outer
        else:  # The body hands on an input or a constant, or gives one tensor twice.
            copies.reshape(tensors.get(inner, inner), outer.shape_signature or outer.shape, outer)
    operators = (
        replace(op.rewired(tensors), layer=f"{call.layer}/{op.layer}") for op in body.operators
    )
    return [op.standing_for(op, call) for op in (*operators, *copies.operators)]
