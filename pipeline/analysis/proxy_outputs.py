"""Outputs to steer by.

The error after a SOFTMAX comes from the few samples near a tie, so a search would overfit them.
In its place stand its logits, less their mean, which it ignores.
"""

from dataclasses import replace

from pipeline.analysis.masks import masked_spans
from pipeline.graph import Graph, Model, Operator, Tensor, Trait
from pipeline.graph.builder import Builder


def _behind(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """A tensor, and those that it only reshapes or converts."""
    chain = [tensor]
    while (op := graph.producer.get(chain[-1])) and (
        op.has(Trait.CONVERTS) or op.has(Trait.RESHAPES)
    ):
        chain.append(op.operands[0])
    return chain


def final_softmax(graph: Graph, output: Tensor) -> Operator | None:
    op = graph.producer.get(_behind(graph, output)[-1])
    return op if op and op.code == "SOFTMAX" and op.operands[0] in graph.producer else None


def _proxies(graph: Graph) -> dict[Tensor, Tensor]:
    """By output, the logits that stand in for it. Not those that a mask could swamp."""
    ends = {
        output: op.operands[0] for output in graph.outputs if (op := final_softmax(graph, output))
    }
    # With no range known, whatever has the form of a mask counts as one.
    masked = masked_spans(Model((graph,)), dict.fromkeys(graph.activations, (0.0, 0.0)))
    return {output: logits for output, logits in ends.items() if logits not in masked}


def behind_proxies(graph: Graph) -> set[Tensor]:
    """The logits and what follows them. Their own rounding shows only in the real outputs."""
    return {
        tensor
        for output, logits in _proxies(graph).items()
        for tensor in (*_behind(graph, output), *_behind(graph, logits))
    }


def with_proxy_outputs(model: Model) -> Model:
    """A float model as one entry graph, with the same operators first."""
    graph, b, outputs = model.main, Builder(), []
    steered = _proxies(graph)
    for output in graph.outputs:
        if logits := steered.get(output):
            output = b.map(
                "SUB", logits, b.reduce("MEAN", logits, [len(logits.shape) - 1], keep=True)
            )
        outputs.append(output)
    operators = *graph.operators, *b.operators
    return model.calling(replace(graph, outputs=tuple(outputs), operators=operators))
