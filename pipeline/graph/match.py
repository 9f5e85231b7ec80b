"""The pattern matcher.

A pattern is a function that starts at one operator and walks to its neighbours through a `Matcher`.
Each step states what it expects to find, and the first that fails ends the attempt.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from pipeline.graph.model import Graph
from pipeline.graph.operator import Activation, Operator
from pipeline.graph.ops import Trait
from pipeline.graph.tensor import Tensor

Result = TypeVar("Result")


class Mismatch(Exception):
    """The graph does not have the pattern at this operator."""


def require(condition: object) -> None:
    if not condition:
        raise Mismatch


@dataclass(frozen=True)
class Matcher:
    """The steps that a pattern can take in one graph."""

    graph: Graph

    def producer(self, tensor: Tensor, *codes: str) -> Operator:
        """The operator that makes a tensor, which must have one of the codes if any is given."""
        return _of_kind(self.graph.producer.get(tensor), codes)

    def sole_reader(self, tensor: Tensor, *codes: str) -> Operator:
        """The only operator that reads a tensor. An output of the graph has none."""
        return _of_kind(self.graph.sole_consumer(tensor), codes)

    def path(self, tensor: Tensor, *codes: str) -> list[Operator]:
        """Walk back through reshapes to a producer without a fused activation, and list them."""
        path = [self.producer(tensor)]
        while path[0].has(Trait.RESHAPES):
            path.insert(0, self.producer(path[0].operands[0]))
        require(path[0].code in codes and path[0].activation is Activation.NONE)
        return path

    def readers(self, tensor: Tensor, code: str) -> list[Operator]:
        """The operators of this code that read a tensor, directly or through reshapes."""
        reached = list(self.graph.consumers[tensor])
        for op in reached:
            reached += self.graph.consumers[op.outputs[0]] if op.has(Trait.RESHAPES) else ()
        return [op for op in reached if op.code == code]


def _of_kind(op: Operator | None, codes: tuple[str, ...]) -> Operator:
    if op is None or (codes and op.code not in codes):
        raise Mismatch
    return op


def with_constant(op: Operator) -> tuple[Tensor, Tensor]:
    """The two operands of an operator that has one activation and one constant, in that order."""
    activation, fixed = sorted(op.operands, key=lambda tensor: tensor.is_constant)
    require(fixed.is_constant and not activation.is_constant)
    return activation, fixed


def matches(graph: Graph, pattern: Callable[[Matcher, Operator], Result]) -> Iterator[Result]:
    """What the pattern returns at each operator where it matches, in running order."""
    matcher = Matcher(graph)
    for op in graph.operators:
        with suppress(Mismatch):
            yield pattern(matcher, op)
