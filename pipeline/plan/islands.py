"""Joins float operators that only a few cheap integer operators lie between.

    SQUARED_DIFFERENCE -> MEAN -> ADD -> RSQRT
          float           int8    int8   float       =>     all in float

There the integers would save no work, and their conversions would cost time and accuracy.
"""

from collections.abc import Container

from pipeline.graph import Operator
from pipeline.plan.plan import Plan


def stranded(plan: Plan, pinned: Container[str]) -> list[Operator]:
    """The integer operators that are cut off, by float ones, from all that gain from integers."""
    io_types = *plan.scheme.input_types, *plan.scheme.output_types
    ends = zip((*plan.model.main.inputs, *plan.model.main.outputs), io_types, strict=True)
    integer_ends = {tensor for tensor, dtype in ends if dtype is not tensor.dtype}
    cut_off: list[Operator] = []
    seen: set[Operator] = set()
    for graph in plan.model.graphs:
        for first in graph.operators:
            if first in seen or not plan.modes[first].is_integer:
                continue
            region, beside_float, gains = [first], False, False
            seen.add(first)
            for op in region:
                tensors = [
                    t for t in (*op.operands, *op.outputs) if t.is_float and not t.is_constant
                ]
                gains |= bool(op.macs) or op.has_weights or op.layer in pinned
                gains |= not integer_ends.isdisjoint(tensors)
                for tensor in tensors:
                    for other in filter(
                        None, (graph.producer.get(tensor), *graph.consumers[tensor])
                    ):
                        beside_float |= not plan.modes[other].is_integer
                        if plan.modes[other].is_integer and other not in seen:
                            seen.add(other)
                            region.append(other)
            cut_off += region if beside_float and not gains else ()
    return cut_off
