"""Gives the roundings that training left in a model one form, FAKE_QUANT."""

import numpy as np

from pipeline.graph import Graph, Operator, Options, Range, constant
from pipeline.graph.arithmetic import round_onto
from pipeline.rewrite.base import each_graph


@each_graph
def pairs_to_fake_quant(graph: Graph) -> Graph:
    """QUANTIZE -> DEQUANTIZE     =>     FAKE_QUANT, in a graph that has no other integers"""
    changes: dict[Operator, list[Operator]] = {}
    folded = {}
    for tensor in (t for t in graph.activations if t.is_quantized):
        op, readers, grid = graph.producer.get(tensor), graph.consumers[tensor], tensor.grid
        paired = op and op.code == "QUANTIZE" and {x.code for x in readers} == {"DEQUANTIZE"}
        if not (op and grid and paired and op.operands[0].is_float) or tensor in graph.outputs:
            return graph
        x, changes[op] = op.operands[0], []
        for reader in readers:
            if x.is_constant:
                values = grid.real(round_onto(x.values, grid))
                folded[reader.outputs[0]], changes[reader] = constant(reader.name, values), []
            elif len(grid.scale) > 1:
                return graph
            else:
                ends = np.iinfo(grid.dtype.numpy)
                low, high = grid.scale[0] * (np.array([ends.min, ends.max]) - grid.zero_point[0])
                fields = {"min": float(low), "max": float(high), "numBits": grid.dtype.bits}
                options = Options("FakeQuantOptions", fields)
                changes[reader] = [
                    Operator("FAKE_QUANT", (x,), reader.outputs, options, reader.layer)
                ]
    return graph.replacing(changes).rewired(folded) if changes else graph


def trained_span(op: Operator) -> Range | None:
    """The ends of the 8-bit grid that a FAKE_QUANT rounds to. It moves them so that 0 is a step."""
    low, high = op.option("min", 0), op.option("max", 0)
    if op.code != "FAKE_QUANT" or op.option("numBits") != 8 or not low <= 0 <= high > low:
        return None
    scale = (high - low) / 255
    zero = int(-low / scale + 0.5)
    return -zero * scale, (255 - zero) * scale
