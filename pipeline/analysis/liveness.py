"""Which activations are alive between operators, and the pieces of a graph between two cuts."""

from collections.abc import Sequence
from itertools import accumulate

from pipeline.graph import DType, Graph, Operator, Tensor, Trait


def divisible(graph: Graph) -> bool:
    """Whether the graph gives the same results when it runs in pieces."""
    return not any(op.has(Trait.STATEFUL) for op in graph.operators) and all(
        tensor.dtype is not DType.other for tensor in graph.activations
    )


class Liveness:
    """Tells which activations are alive at each cut. Cut k lies just before operator k."""

    def __init__(self, graph: Graph) -> None:
        operators = graph.operators
        self.made = {t: k for k, op in enumerate(operators) for t in op.outputs}
        self.made |= dict.fromkeys(graph.inputs, -1)
        self.last = {t: k for k, op in enumerate(operators) for t in op.operands if t in self.made}
        self.last |= {t: len(operators) for t in graph.outputs if t in self.made}
        changes = [0] * (len(operators) + 2)
        for tensor, last in self.last.items():
            changes[self.made[tensor] + 1] += tensor.size
            changes[last + 1] -= tensor.size
        self.elements = list(accumulate(changes[:-1]))
        """How many elements are alive at each cut."""

    def alive(self, tensor: Tensor, cut: int) -> bool:
        return self.made[tensor] < cut <= self.last.get(tensor, -1)

    def piece(self, operators: Sequence[Operator], start: int) -> Graph:
        """Make a graph of the operators from position `start` on, with its inputs and outputs."""
        stop = start + len(operators)
        read = (t for op in operators for t in op.operands if self.made.get(t, stop) < start)
        kept = (t for op in operators for t in op.outputs if self.alive(t, stop))
        return Graph(tuple(dict.fromkeys(read)), tuple(kept), tuple(operators))

    def peak_bytes(self) -> int:
        """The most bytes of activations that are held while one operator runs."""
        changes = [0] * (len(self.elements) + 1)
        for tensor, made in self.made.items():
            changes[max(made, 0)] += tensor.bytes
            changes[max(self.last.get(tensor, made), 0) + 1] -= tensor.bytes
        return max(accumulate(changes))
