"""Outputs to steer by.

The error after a SOFTMAX comes from the few samples near a tie, so a search would overfit them.
In its place stand its logits, less their mean, which it ignores.
"""

from dataclasses import replace

from pipeline.graph import Graph, Model, Operator, Tensor
from pipeline.graph.builder import Builder


def _behind(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """A tensor, and those that it only reshapes or converts."""
    chain = [tensor]
    while (op := graph.producer.get(chain[-1])) and op.code in (
        "QUANTIZE",
        "DEQUANTIZE",
        "RESHAPE",
    ):
        chain.append(op.sources[0])
    return chain


def final_softmax(graph: Graph, output: Tensor) -> Operator | None:
    op = graph.producer.get(_behind(graph, output)[-1])
    return op if op and op.code == "SOFTMAX" and op.sources[0] in graph.producer else None


def unsteered(graph: Graph) -> set[Tensor]:
    """The logits and what follows them. Their own rounding shows only in the real outputs."""
    return {
        tensor
        for output in graph.outputs
        if (op := final_softmax(graph, output))
        for tensor in (*_behind(graph, output), *_behind(graph, op.sources[0]))
    }


def steering(model: Model) -> Model:
    """A float model as one entry graph, with the same operators first."""
    graph, b, outputs = model.main, Builder(), []
    for output in graph.outputs:
        if op := final_softmax(graph, output):
            logits = op.sources[0]
            output = b.map(
                "SUB", logits, b.reduce("MEAN", logits, [len(logits.shape) - 1], keep=True)
            )
        outputs.append(output)
    operators = *graph.operators, *b.operators
    return model.calling(replace(graph, outputs=tuple(outputs), operators=operators))
