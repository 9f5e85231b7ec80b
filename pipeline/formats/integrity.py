"""Checks that a parsed model is whole, so that a damaged one never reaches LiteRT."""

from pipeline.errors import UserError
from pipeline.graph import Model


def check_model(model: Model) -> Model:
    for graph in model.graphs:
        ready = set(graph.inputs)
        for op in graph.operators:
            for tensor in op.sources:
                if tensor not in ready and tensor in graph.producer:
                    raise UserError(
                        f"{op} reads {tensor.name!r} before it is made: "
                        "the graph has a cycle or is out of order."
                    )
            ready.update(op.outputs)
    return model
