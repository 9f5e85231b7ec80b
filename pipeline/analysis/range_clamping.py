"""Limits each range to what the tensor's consumers can tell apart.

    scores [-4, 5] --+                          scores [-4, 5] --+
                     ADD -> SOFTMAX     =>                       ADD [-12, 5] -> SOFTMAX
    mask [-1e9, 0] --+                          mask  [-17, 0] --+

The walk goes from the outputs to the inputs. Each operator says which interval of an input can
still change its output's grid value; a tensor keeps the union over its consumers.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.graph import Graph, Model, Operator, Range, Tensor, Trait
from pipeline.graph.operator import Activation

INF = math.inf
EVERYTHING = (-INF, INF)
# A factor from here up makes a mask out of zeros and ones.
MASK_FACTOR = 1e3


@dataclass
class ClampedRanges:
    """The ranges of a model's tensors, cut down to what their readers can tell apart."""

    spans: dict[Tensor, Range] = field(default_factory=dict)
    bounds: dict[tuple[Operator, int], Range] = field(default_factory=dict)
    """The interval to clip a constant to, by its operator and input position."""
    peaks: dict[Tensor, float] = field(default_factory=dict)
    """The largest magnitude of each tensor before it was limited."""


def clamp_ranges(
    model: Model, spans: Mapping[Tensor, Range], row_maxima: Mapping[Tensor, float], bits: int
) -> ClampedRanges:
    """Clamp for grids of `bits` bits. `row_maxima` is as in `Ranges.row_maxima`."""
    limits = ClampedRanges()
    for graph in model.graphs:
        _Walk(graph, spans, row_maxima, bits, limits).run()
    return limits


def span_of(tensor: Tensor, spans: Mapping[Tensor, Range], unknown: Range) -> Range:
    if tensor.data is not None and tensor.size:
        return float(tensor.data.min()), float(tensor.data.max())
    return spans.get(tensor, unknown)


def picks_in_rows(op: Operator) -> bool:
    """Whether an operator is an ARG_MAX over the last axis."""
    if op.code != "ARG_MAX" or op.operands[1].data is None:
        return False
    return op.operands[1].data.reshape(-1).tolist() in ([-1], [len(op.operands[0].shape) - 1])


def _clamp(span: Range, bounds: Range) -> Range:
    return min(max(span[0], bounds[0]), bounds[1]), max(min(span[1], bounds[1]), bounds[0])


@dataclass
class _Walk:
    graph: Graph
    spans: Mapping[Tensor, Range]
    row_maxima: Mapping[Tensor, float]
    bits: int
    limits: ClampedRanges

    def run(self) -> None:
        needed: dict[Tensor, Range] = dict.fromkeys(self.graph.outputs, EVERYTHING)

        for op in reversed(self.graph.operators):
            made = self.settle(op.outputs, needed) or [EVERYTHING]
            # A grid always holds zero.
            out = min(0, *(low for low, _ in made)), max(0, *(high for _, high in made))
            for index, tensor in enumerate(op.inputs):
                if tensor is None or not tensor.is_float or op.has(Trait.READS_SHAPE):
                    continue
                low, high = self.need(op, index, out)
                if not tensor.is_constant:
                    before = needed.get(tensor, (INF, -INF))
                    needed[tensor] = min(before[0], low), max(before[1], high)
                elif (low, high) != EVERYTHING:
                    self.limits.bounds[op, index] = low, high
        self.settle(self.graph.inputs, needed)

    def settle(self, tensors: tuple[Tensor, ...], needed: Mapping[Tensor, Range]) -> list[Range]:
        known = (t for t in tensors if t in self.spans)
        clamped = {t: _clamp(self.spans[t], needed.get(t, EVERYTHING)) for t in known}
        self.limits.spans |= clamped
        return list(clamped.values())

    def span(self, tensor: Tensor) -> Range:
        return span_of(tensor, self.spans, EVERYTHING)

    def need(self, op: Operator, index: int, out: Range) -> Range:
        """Return the interval beyond which an input no longer changes the output within `out`."""
        if op.activation is Activation.TANH:
            return EVERYTHING
        if op.has(Trait.SELECTS):
            return out
        # exp(-tail) is well under half a step of a grid over [0, 1].
        tail = 8.0 if self.bits == 8 else 13.0
        match op.code:
            case "HARD_SWISH":
                # A step more, as the grid ends wherever its zero point rounds to.
                return -3 - max(self.span(op.operands[0])[1], 0) / 200, INF
            case "GELU":
                return -tail / 2, INF
            case "ELU":
                return -tail, INF
            case "TANH":
                return -tail / 2, tail / 2
            case "LOGISTIC":
                return min(self.span(op.operands[0])[1], 0) - tail, tail
            case "EXP" if 0 < out[1] < INF:
                return math.log(out[1]) - tail, math.log(out[1])
            case "SOFTMAX" if op.option("beta", 0) > 0:
                logits = op.operands[0]
                reach = (tail + math.log(max(logits.shape[-1:] or (1,)))) / op.option("beta")
                return self.lowest_maximum(logits) - reach, INF
            case "ARG_MAX" if picks_in_rows(op) and op.operands[0] in self.row_maxima:
                # Below the lowest winner, with as much room again for samples not seen.
                lowest_maximum, top = self.row_maxima[op.operands[0]], self.span(op.operands[0])[1]
                return lowest_maximum - max(abs(lowest_maximum), abs(top)), INF
            case _ if op.info.table is not None:
                # Other indices pick other values, so only a mask is limited.
                far = max(map(abs, self.span(op.operands[index]))) >= MASK_FACTOR
                return out if far and max(-out[0], out[1]) < MASK_FACTOR else EVERYTHING
            case "NEG":
                return -out[1], -out[0]
            case "ADD" | "SUB":
                return self.summand(op, index, out)
            case "MUL" | "DIV":
                return self.factor(op, index, out)
        return EVERYTHING

    def lowest_maximum(self, logits: Tensor) -> float:
        """Return the lowest row maximum as measured, or else the unmasked scores' low end."""
        if logits in self.row_maxima:
            return self.row_maxima[logits]
        op = self.graph.producer.get(logits)
        if op is None or op.code != "ADD" or self.span(logits)[0] > -MASK_FACTOR:
            return -INF
        return max(self.span(tensor)[0] for tensor in op.operands)

    def summand(self, op: Operator, index: int, out: Range) -> Range:
        low, high = self.span(op.operands[1 - index])
        if op.code == "SUB":
            return (out[0] + low, out[1] + high) if index == 0 else (low - out[1], high - out[0])
        return out[0] - high, out[1] - low

    def factor(self, op: Operator, index: int, out: Range) -> Range:
        tensor, other = op.operands[index], op.operands[1 - index]
        if tensor.is_constant and op.code == "MUL":
            # A larger factor would saturate the output from the other input's first step on.
            peak = max(map(abs, self.span(other)))
            if max(map(abs, self.span(tensor))) < MASK_FACTOR or not 0 < peak < INF:
                return EVERYTHING
            bound = 255 * max(-out[0], out[1]) / peak
            return -bound, bound
        if other.data is None or (op.code == "DIV" and index == 1):
            return EVERYTHING
        factors = self.span(other)
        if factors[0] * factors[1] <= 0 or not max(map(abs, factors)) < MASK_FACTOR:
            return EVERYTHING
        ends = [end / by if op.code == "MUL" else end * by for end in out for by in factors]
        return min(ends), max(ends)
