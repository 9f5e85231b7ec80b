"""Keeps a positive divisor from rounding to zero.

    variance -> ADD epsilon -> RSQRT     =>     variance -> ADD epsilon -> MAXIMUM step -> RSQRT

An epsilon is far below one step of any grid, so a row of zeros would divide by zero. The MAXIMUM
moves zero to the first step and leaves every other value alone, which a larger epsilon would not.
"""

import math

from pipeline.graph import Graph, Operator, Tensor
from pipeline.plan.plan import Plan, Value

DIVISORS = {"RSQRT": 0, "LOG": 0, "DIV": 1}
"""The input that must not be zero."""
_KEEPS_ZERO = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "BROADCAST_TO", "TILE", "SQRT")


def chain(graph: Graph, op: Operator) -> list[tuple[Operator, int]]:
    """The uses that lead to an operator's divisor and pass a zero on to it, the last one first."""
    if op.code not in DIVISORS:
        return []
    uses = [(op, DIVISORS[op.code])]
    maker = graph.producer.get(op.sources[DIVISORS[op.code]])
    while maker and maker.code in _KEEPS_ZERO:
        uses.append((maker, 0))
        maker = graph.producer.get(maker.sources[0])
    return uses


def positive_divisors(graph: Graph) -> set[Tensor]:
    """The tensors on the way to a divisor that a root or a logarithm shows to be positive."""
    found = set()
    for last in graph.operators:
        uses = chain(graph, last)
        if any(op.code in ("RSQRT", "LOG", "SQRT") for op, _ in uses):
            found |= {op.sources[index] for op, index in uses}
    return found


def least_divisor(plan: Plan, graph: Graph, op: Operator) -> float:
    """The smallest divisor above zero that rounding leaves; 0 if there is nothing to guard."""
    least = 0.0
    for reader, index in reversed(chain(graph, op)):
        value: Value | None = plan.uses[reader][index]
        while value:
            if value.grid and not value.tensor.is_constant:
                if op.code == "DIV" and value.span[0] < 0:
                    return 0.0
                least = max(least, float(value.grid.scale[0]))
            value = value.source
        least = math.sqrt(least) if reader.code == "SQRT" else least
    return least
