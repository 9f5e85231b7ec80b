"""Keeps the small part of an output that is joined from parts of very different range.

    boxes  [0, 640] --+                       boxes  -> QUANTIZE --+
                      CONCATENATION     =>                         CONCATENATION in int16
    scores [0, 9]   --+                       scores -> QUANTIZE --+

A float output needs no common 8-bit grid, so each part keeps its own until it is joined.
"""

import math
from collections.abc import Mapping

from pipeline.analysis.parts import joined_from
from pipeline.analysis.range_clamping import span_of
from pipeline.graph import FLOAT, DType, Graph, Mode, Model, Operator, Range, Tensor
from pipeline.plan.scheme import Scheme

# By width in bits, how many times wider than a part the whole may be.
TOLERATED = {8: 6.0, 16: 256.0}


def wide_joins(model: Model, scheme: Scheme, spans: Mapping[Tensor, Range]) -> dict[str, Mode]:
    """Choose the mode of each uneven join, and of what follows it up to an output."""
    graph, default, target = model.main, scheme.default, scheme.target
    floats, int16 = scheme.float_as_last_resort, scheme.wide
    modes = {}
    for op, ratio in _ratios(graph, scheme, spans).items():
        if ratio <= TOLERATED.get(default.activations.bits, math.inf):
            continue
        wide = int16 if int16 and target.resolve(op, int16) != FLOAT else None
        chosen = FLOAT if floats and (wide is None or ratio > TOLERATED[16]) else wide
        if chosen and chosen != default and op.layer not in scheme.pins:
            modes[op.layer] = chosen
    return modes


def _ratios(graph: Graph, scheme: Scheme, spans: Mapping[Tensor, Range]) -> dict[Operator, float]:
    """For the operators that assemble float outputs, the whole range over the narrowest part's."""
    types = zip(graph.outputs, scheme.output_types, strict=True)
    wanted = {tensor for tensor, dtype in types if dtype is DType.float32}
    assembling = []
    for op in reversed(graph.operators):
        if (parts := joined_from(op)) and op.outputs[0] in wanted:
            assembling.append(op)
            wanted.update(parts)

    def width(tensor: Tensor) -> float:
        span = span_of(tensor, spans, (0.0, 0.0))
        return max(span[1], 0.0) - min(span[0], 0.0)

    narrowest: dict[Tensor, float] = {}
    for op in reversed(assembling):
        if widths := [w for t in joined_from(op) if (w := narrowest.get(t) or width(t))]:
            narrowest[op.outputs[0]] = min(widths)
    return {graph.producer[t]: width(t) / least for t, least in narrowest.items()}
