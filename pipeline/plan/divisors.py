"""Keeps a positive divisor from rounding to zero.

    variance -> ADD epsilon -> RSQRT     =>     variance -> ADD epsilon -> MAXIMUM step -> RSQRT

An epsilon is far below one step of any grid, so a row of zeros would divide by zero. The MAXIMUM
moves zero to the first step and leaves every other value alone, which a larger epsilon would not.
"""

import math

from pipeline.graph import Graph, Operator, Tensor
from pipeline.plan.plan import Plan, Value

_DIVISORS = {"RSQRT": 0, "LOG": 0, "DIV": 1}
_KEEPS_ZERO = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "BROADCAST_TO", "TILE", "SQRT")


def divisor_index(op: Operator) -> int | None:
    """The input at which zero makes an operator's result infinite."""
    if op.code == "POW" and (exponent := op.sources[1].data) is not None:
        return 0 if exponent.max() < 0 else None
    return _DIVISORS.get(op.code)


def chain(graph: Graph, op: Operator) -> list[tuple[Operator, int]]:
    """The uses that lead to an operator's divisor and pass a zero on to it, the last one first."""
    if (index := divisor_index(op)) is None:
        return []
    uses, maker = [(op, index)], graph.producer.get(op.sources[index])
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
    uses, least = chain(graph, op), 0.0
    if not uses or not _is_positive(plan, *uses[0]):
        return least
    for reader, index in reversed(uses):
        value: Value | None = plan.uses[reader][index]
        while value:
            if value.grid and not value.tensor.is_constant:
                least = max(least, float(value.grid.scale[0]))
            value = value.source
        least = math.sqrt(least) if reader.code == "SQRT" else least
    return least


def _is_positive(plan: Plan, op: Operator, index: int) -> bool:
    """Where the float model takes the logarithm of zero, it means to: that makes a mask."""
    low, _ = plan.ranges.observed.get(op.sources[index], (-1.0, 0.0))
    return op.code == "RSQRT" or low > 0 or (low == 0 and op.code == "DIV")
