"""Proxy outputs, on which a search measures its error in place of the real ones.

The error after a SOFTMAX comes from the few samples near a tie, so a search would overfit them.
In its place stand its logits, less their mean, which it ignores.
"""

from dataclasses import replace

from pipeline.analysis.masks import masked_spans
from pipeline.graph import Graph, Model, Operator, Tensor, Trait
from pipeline.graph.builder import Builder


def _behind(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """A tensor, and those that it only reshapes or converts."""
    chain, passing = [tensor], Trait.CONVERTS | Trait.RESHAPES
    while (op := graph.producer.get(chain[-1])) and op.info.traits & passing:
        chain.append(op.operands[0])
    return chain


def final_softmax(graph: Graph, output: Tensor) -> Operator | None:
    op = graph.producer.get(_behind(graph, output)[-1])
    return op if op and op.code == "SOFTMAX" and op.operands[0] in graph.producer else None


def _proxies(graph: Graph) -> dict[Tensor, Tensor]:
    """Map each output to the logits that stand in for it, unless a mask could swamp them."""
    ends = {t: op.operands[0] for t in graph.outputs if (op := final_softmax(graph, t))}
    if not ends:
        return {}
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
    """Make one entry graph with proxy outputs. The model's own operators come first."""
    graph, b, outputs = model.main, Builder(), []
    if not (proxies := _proxies(graph)) and len(model.entries) == 1:
        return model
    for output in graph.outputs:
        if logits := proxies.get(output):
            mean = b.reduce("MEAN", logits, [len(logits.shape) - 1], keep=True)
            output = b.map("SUB", logits, mean)
        outputs.append(output)
    operators = *graph.operators, *b.operators
    return model.calling(replace(graph, outputs=tuple(outputs), operators=operators))
