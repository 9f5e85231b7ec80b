"""Keeps a positive divisor from rounding to zero.

    variance -> ADD epsilon -> RSQRT     =>     variance -> ADD epsilon -> MAXIMUM step -> RSQRT

An epsilon is far below one step of any grid, so a row of zeros would divide by zero. The MAXIMUM
moves zero to the first step and leaves every other value alone, which a larger epsilon would not.
"""

import math

from pipeline.analysis.divisors import divisor_chain
from pipeline.graph import Graph, Operator
from pipeline.plan.plan import Plan, Value


def least_divisor(plan: Plan, graph: Graph, op: Operator) -> float:
    """Return the least positive divisor that rounding leaves, or 0 if none needs a guard."""
    uses, least = divisor_chain(graph, op), 0.0
    if not uses or not _is_positive(plan, *uses[0]):
        return least
    for reader, index in reversed(uses):
        value: Value | None = plan.uses[reader][index]
        while value:
            if value.grid and not value.tensor.is_constant:
                least = max(least, float(value.grid.scale[0]))
            value = value.converted_from
        least = math.sqrt(least) if reader.code == "SQRT" else least
    return least


def _is_positive(plan: Plan, op: Operator, index: int) -> bool:
    """Whether a divisor is meant to be above zero. A logarithm of zero makes a mask instead."""
    low, _ = plan.ranges.observed.get(op.operands[index], (-1.0, 0.0))
    return op.code == "RSQRT" or low > 0 or (low == 0 and op.code == "DIV")
