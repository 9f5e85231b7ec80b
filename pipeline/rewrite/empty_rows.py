"""Keeps rows of zeros, such as padding, out of a normalization's ranges.

    variance -> ADD epsilon -> RSQRT -> MUL     =>     ... RSQRT -> MUL gate -> MUL

On such a row RSQRT gives 1 / sqrt(epsilon), hundreds of times its usual value, and the product is
zero whatever it gives. The gate is 0 there and 1 elsewhere. Only calibration runs this model.
The same goes for 1 / SQRT and for POW with a negative exponent.
"""

from dataclasses import replace

from pipeline.analysis.divisors import divisor_chain
from pipeline.graph import Graph, Operator, Tensor
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require, with_constant
from pipeline.rewrite.base import Changes, each_match


@each_match
def without_empty_rows(match: Matcher, op: Operator) -> Changes:
    uses = divisor_chain(match.graph, op)
    require(uses and op.code != "LOG" and sum(not t.is_constant for t in op.operands) == 1)
    require(_only_multiplies(match.graph, op.outputs[0]))
    divisor, first = (reader.operands[index] for reader, index in (uses[0], uses[-1]))
    _, epsilon = with_constant(match.producer(first, "ADD", "MAXIMUM"))
    require(epsilon.size == 1 and 1e-30 < epsilon.values.item() <= 1e-2)
    empty = epsilon.values.item() ** 0.5 ** sum(reader.code == "SQRT" for reader, _ in uses)
    b, raw = Builder(), op.outputs[0].like("")
    b.operators.append(replace(op, outputs=(raw,)))
    excess = b.map("MUL", b.map("SUB", divisor, 1.02 * empty), 1e3 / empty)
    b.map("MUL", raw, b.map("RELU_0_TO_1", excess), into=op.outputs[0])
    return {op: b.operators}


def _only_multiplies(graph: Graph, tensor: Tensor) -> bool:
    return tensor not in graph.outputs and all(
        op.code == "MUL" or (op.code == "RESHAPE" and _only_multiplies(graph, op.outputs[0]))
        for op in graph.consumers[tensor]
    )
