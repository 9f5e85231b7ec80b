"""Words LiteRT's failures in terms of the user's layers, in place of its own node numbers."""

import re

from pipeline.engine import loops
from pipeline.errors import UserError
from pipeline.graph import Graph

_NODE = re.compile(r"Node number (\d+) \((\w+)\) failed to \w+\.")
_NO_MEMORY = re.compile(r"^$|bad_alloc|(failed|unable) to allocate", re.IGNORECASE)
DELEGATE = "TfLiteXNNPackDelegate"
"""LiteRT's messages call all the operators that XNNPACK took by this one name."""
_OURS = "That is a fault of circle-quant, not of the model. Please report it."


def failure(error: Exception, graph: Graph | None = None, *, simulated: bool = False) -> UserError:
    """Explain why `graph` did not run. In a simulation, an operator without a layer is our own."""
    text = " ".join(str(error).split())
    reason = " ".join(_NODE.sub(" ", text).split()).rstrip(".") or "no reason given"
    if graph is None:
        return UserError(f"LiteRT cannot run the model: {text or 'there is not enough memory.'}")
    if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
        return _out_of_memory(graph)
    # The last node is the graph's own, and those before it are in the graphs that it calls.
    number, code = (_NODE.findall(text) or [("", "")])[-1]
    if code == DELEGATE and simulated:
        return UserError(f"XNNPACK cannot run the simulation of the model: {reason}. {_OURS}")
    if not number or int(number) >= len(graph.operators):
        return UserError(f"LiteRT cannot run the model: {reason}.")
    op = graph.operators[int(number)]
    if loops.STOPPED.search(text):
        return UserError(
            f"A loop in {op} has not ended after {loops.MOST_ROUNDS:,} rounds. "
            "Check its condition, and that the samples are inputs on which it ends."
        )
    if simulated and not op.layer:
        return UserError(
            f"LiteRT cannot run a {op.code} that was added to measure the model: {reason}. {_OURS}"
        )
    shapes = " and ".join(str(list(tensor.shape)) for tensor in op.operands) or "nothing"
    return UserError(f"LiteRT cannot run the model: {op}, which reads {shapes}, fails: {reason}.")


def _out_of_memory(graph: Graph) -> UserError:
    sizes = {t: t.size * t.dtype.numpy.itemsize for t in graph.activations if t.name}
    text = "There is not enough memory to run the model."
    if sizes:
        largest = max(sizes, key=sizes.__getitem__)
        text += (
            f" Its largest activation, {largest.name!r} of shape {list(largest.shape)}, takes "
            f"{sizes[largest] / 2**20:,.0f} MiB on each thread."
        )
    return UserError(f"{text} Set threads=1, or export the model with smaller inputs.")
