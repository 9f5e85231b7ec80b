"""What a model costs to run."""

from dataclasses import dataclass

from pipeline.analysis.liveness import Liveness
from pipeline.formats.flatbuffer.buffers import Buffers
from pipeline.formats.flatbuffer.packing import raw_bytes
from pipeline.graph import DType, Model, Operator, Tensor, Trait

WIDE = {DType.int16, DType.float16, DType.float32}
_NOT_DATA = {DType.int32, DType.int64, DType.bool}


@dataclass(frozen=True)
class Cost:
    """The work and the memory of one run of a model."""

    macs: int
    wide_mac_share: float
    """The share of the multiply-accumulates in operators that are wider than 8 bits."""
    wide_activation_share: float
    """The share of the activation elements that such operators make."""
    conversions: int
    weight_bytes: int
    """The bytes of the constants, with equal ones counted once, as the file stores them."""
    activation_bytes: int
    """The most bytes of activations that are alive together."""


def is_wide(op: Operator) -> bool:
    return any(t is not None and t.dtype in WIDE for t in (*op.inputs[:2], *op.outputs[:1]))


def cost_of(model: Model) -> Cost:
    working = [
        op
        for op in model.operators
        if op.outputs and not op.has(Trait.CONVERTS) and op.outputs[0].dtype not in _NOT_DATA
    ]
    wide = [op for op in working if is_wide(op)]
    macs = sum(op.macs for op in working)
    elements = sum(op.outputs[0].size for op in working)
    return Cost(
        macs=macs,
        wide_mac_share=sum(op.macs for op in wide) / max(macs, 1),
        wide_activation_share=sum(op.outputs[0].size for op in wide) / max(elements, 1),
        conversions=sum(op.has(Trait.CONVERTS) for op in model.operators),
        weight_bytes=constant_bytes(model),
        activation_bytes=max(Liveness(graph).peak_bytes() for graph in model.graphs),
    )


def _scale_bytes(tensor: Tensor) -> int:
    """The float16 scales of blocks are constants too."""
    return 2 * tensor.size // tensor.block if tensor.block else 0


def constant_bytes(model: Model) -> int:
    buffers, constants = Buffers(), (t for t in model.tensors if t.is_constant)
    return sum({buffers.index(raw_bytes(t)): t.bytes + _scale_bytes(t) for t in constants}.values())
