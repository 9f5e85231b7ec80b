"""Leaves room for an attention mask that hid nothing in any calibration sample.

    keep [1, 1] -> SUB [0, 0] -> MUL -1e9 [0, 0] -> ADD -> SOFTMAX
              =>   SUB [0, 1] -> MUL -1e9 [-inf, 0] -> ADD [-inf, ...] -> SOFTMAX

The infinite ends are then limited, like those of a mask that was seen.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from pipeline.analysis.range_clamping import MASK_FACTOR, span_of
from pipeline.graph import Graph, Model, Operator, Range, Tensor, Trait

# A mask lies within this many operators of its SOFTMAX.
DEPTH = 10
_ZERO = (0.0, 0.0)


def masked_spans(model: Model, spans: Mapping[Tensor, Range]) -> dict[Tensor, Range]:
    """Give the ranges between a mask and its SOFTMAX as they are once it hides something."""
    extended: dict[Tensor, Range] = {}
    for graph in model.graphs:
        search = _Search(graph, spans)
        for op in graph.operators:
            if op.code == "SOFTMAX":
                search.masked(op.operands[0], -1, DEPTH)
        extended |= search.extended
    return extended


@dataclass
class _Search:
    graph: Graph
    spans: Mapping[Tensor, Range]
    extended: dict[Tensor, Range] = field(default_factory=dict)
    known: dict[tuple[Tensor, int], bool] = field(default_factory=dict)

    def masked(self, tensor: Tensor, sign: int, depth: int) -> bool:
        """Whether a mask can send a tensor far to the side of `sign`."""
        if tensor.is_constant and tensor.is_float:
            return sign * span_of(tensor, {}, _ZERO)[sign > 0] >= MASK_FACTOR
        if tensor not in self.spans or not depth:
            return False
        if (tensor, sign) not in self.known:
            op = self.graph.producer.get(tensor)
            span = self.spans[tensor]
            could_be_mask = span == _ZERO or sign * span[sign > 0] >= MASK_FACTOR
            reached = self.made(op, sign, depth - 1) if op else could_be_mask
            self.known[tensor, sign] = reached
            if reached:
                self.extend(tensor, sign * math.inf)
        return self.known[tensor, sign]

    def made(self, op: Operator, sign: int, depth: int) -> bool:
        if op.has(Trait.SELECTS) or op.code in ("ADD", "SUB"):
            signs = [sign, -sign] if op.code == "SUB" else [sign] * len(op.operands)
            sides = zip(op.operands, signs, strict=True)
            return sum(self.masked(tensor, side, depth) for tensor, side in sides) > 0
        if op.code not in ("MUL", "DIV"):
            return False
        operand, scalar = sorted(op.operands, key=lambda tensor: tensor.is_constant)
        if not scalar.is_constant or scalar.size != 1:
            return False
        factor = float(scalar.values.item())
        sign = sign if factor > 0 else -sign
        if op.code == "DIV" or abs(factor) < MASK_FACTOR:
            return self.masked(operand, sign, depth)
        if self.spans.get(operand) != _ZERO:
            return False
        while self.spans.get(operand) == _ZERO:
            self.extend(operand, sign)
            maker = self.graph.producer.get(operand)
            if maker is None or not maker.has(Trait.SELECTS):
                break
            operand = maker.operands[0]
        return True

    def extend(self, tensor: Tensor, end: float) -> None:
        low, high = self.extended.get(tensor, self.spans[tensor])
        self.extended[tensor] = min(low, end), max(high, end)
