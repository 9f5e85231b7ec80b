"""Keeps rows of zeros, such as padding, out of a normalization's ranges.

    variance -> ADD epsilon -> RSQRT -> MUL     =>     ... RSQRT -> MUL gate -> MUL

On such a row RSQRT gives 1 / sqrt(epsilon), hundreds of times its usual value, and the product is
zero whatever it gives. The gate is 0 there and 1 elsewhere. Only calibration runs this model.
The same goes for 1 / SQRT and for POW with a negative exponent.
"""

from dataclasses import replace

from pipeline.graph import Graph, Model, Operator, Tensor
from pipeline.graph.builder import Builder
from pipeline.plan.divisors import chain


def without_empty_rows(model: Model) -> Model:
    changes = {}
    for graph in model.graphs:
        for op in graph.operators:
            if found := _empty_value(graph, op):
                divisor, empty = found
                b, raw = Builder(), op.outputs[0].like("")
                b.operators.append(replace(op, outputs=(raw,)))
                excess = b.map("MUL", b.map("SUB", divisor, 1.02 * empty), 1e3 / empty)
                b.map("MUL", raw, b.map("RELU_0_TO_1", excess), into=op.outputs[0])
                changes[op] = b.operators
    return model.replacing(changes) if changes else model


def _empty_value(graph: Graph, op: Operator) -> tuple[Tensor, float] | None:
    """For a reciprocal of something with an epsilon: its divisor, and what an empty row gives."""
    uses = chain(graph, op)
    reciprocal = op.code != "LOG" and sum(not t.is_constant for t in op.sources) == 1
    if not uses or not reciprocal or not _only_multiplies(graph, op.outputs[0]):
        return None
    divisor, first = (reader.sources[index] for reader, index in (uses[0], uses[-1]))
    adding = graph.producer.get(first)
    if adding is None or adding.code not in ("ADD", "MAXIMUM"):
        return None
    values = [t.values.item() for t in adding.sources if t.is_constant and t.size == 1]
    if not values or not 1e-30 < values[0] <= 1e-2:
        return None
    return divisor, values[0] ** 0.5 ** sum(reader.code == "SQRT" for reader, _ in uses)


def _only_multiplies(graph: Graph, tensor: Tensor) -> bool:
    return tensor not in graph.outputs and all(
        op.code == "MUL" or (op.code == "RESHAPE" and _only_multiplies(graph, op.outputs[0]))
        for op in graph.consumers[tensor]
    )
