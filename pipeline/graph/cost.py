"""What a model costs to run."""

from collections import Counter
from dataclasses import dataclass

from pipeline.graph.model import Graph, Model
from pipeline.graph.operator import CONVERSIONS, Operator
from pipeline.graph.tensor import DType

WIDE = {DType.int16, DType.float16, DType.float32}
_NOT_DATA = {DType.int32, DType.int64, DType.bool}


@dataclass(frozen=True)
class Cost:
    macs: int
    wide_mac_share: float
    """The share of the multiply-accumulates in operators that are wider than 8 bits."""
    wide_activation_share: float
    """The share of the activation elements that such operators make."""
    conversions: int
    weight_bytes: int
    activation_bytes: int
    """The peak of the activations that are alive together."""


def is_wide(op: Operator) -> bool:
    return any(t is not None and t.dtype in WIDE for t in (*op.inputs[:2], *op.outputs[:1]))


def peak_activation_bytes(graph: Graph) -> int:
    """Operators run in order, and a tensor is freed after its last reader."""
    last = {t: step for step, op in enumerate(graph.operators) for t in (*op.outputs, *op.sources)}
    last |= dict.fromkeys(graph.outputs, len(graph.operators))
    freed: Counter[int] = Counter()
    for tensor in graph.activations:
        freed[last.get(tensor, 0)] += tensor.size * tensor.dtype.bits // 8
    peak = alive = sum(t.size * t.dtype.bits // 8 for t in graph.inputs)
    for step, op in enumerate(graph.operators):
        alive += sum(t.size * t.dtype.bits // 8 for t in op.outputs)
        peak = max(peak, alive)
        alive -= freed[step]
    return peak


def cost_of(model: Model) -> Cost:
    working = [
        op
        for op in model.operators
        if op.outputs and op.code not in CONVERSIONS and op.outputs[0].dtype not in _NOT_DATA
    ]
    wide = [op for op in working if is_wide(op)]
    macs = sum(op.macs for op in working)
    elements = sum(op.outputs[0].size for op in working)
    return Cost(
        macs=macs,
        wide_mac_share=sum(op.macs for op in wide) / max(macs, 1),
        wide_activation_share=sum(op.outputs[0].size for op in wide) / max(elements, 1),
        conversions=sum(op.code in CONVERSIONS for op in model.operators),
        weight_bytes=sum(t.size * t.dtype.bits // 8 for t in model.tensors if t.is_constant),
        activation_bytes=max(map(peak_activation_bytes, model.graphs)),
    )
