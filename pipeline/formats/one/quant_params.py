"""Gives an operator's quantization parameters the form of MindSpore Lite's QuantParamHolder."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from pipeline.graph import DType, Model, Operator, Tensor


class QuantType(IntEnum):
    QUANT_NONE = 0
    QUANT_WEIGHT = 4
    QUANT_ALL = 5


class QuantParam(NamedTuple):
    """These are the parameters of one tensor, or of one of its channels."""

    scale: float = 0.0
    zero_point: int = 0
    min: float = 0.0
    max: float = 0.0
    narrow_range: bool = True
    num_bits: int = 8
    inited: bool = False
    block_size: int = 0
    """If not 0, each block of this many weights has a scale, and `scale` is not set."""


Slot = tuple[QuantParam, ...]
_UNSET: Slot = (QuantParam(),)


def _slot(tensor: Tensor | None) -> Slot:
    if tensor is None or tensor.grid is None or not tensor.is_quantized:
        return _UNSET
    if tensor.block:  # They are as many as a 32nd of the weights, and stay in the model's file.
        return (QuantParam(num_bits=tensor.dtype.bits, inited=True, block_size=tensor.block),)
    scales = tensor.grid.scale.tolist()
    low, high = [end.tolist() for end in tensor.recorded or ()] or [[], []]
    if len(low) != len(scales):
        low = high = [0.0] * len(scales)
    narrow = tensor.is_constant and tensor.dtype is not DType.uint8
    rest = narrow and not tensor.grid.zero_point.any(), tensor.dtype.bits, True
    columns = zip(scales, tensor.grid.zero_point.tolist(), low, high, strict=True)
    return tuple(QuantParam(*row, *rest) for row in columns)


def _inited(slot: Slot) -> bool:
    return bool(slot) and slot[0].inited


def _put(slots: list[Slot], index: int, params: Iterable[QuantParam]) -> None:
    if index < 0:
        raise IndexError(f"A slot's index cannot be {index}.")
    slots += [_UNSET] * (index + 1 - len(slots))
    slots[index] = tuple(params)


@dataclass
class QuantParamHolder:
    """Each input and output has a slot, with one QuantParam or one for each channel."""

    inputs: list[Slot] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)
    quant_type: QuantType = QuantType.QUANT_NONE
    enable_huffman_code: bool = False

    def __post_init__(self) -> None:
        self.inputs, self.outputs = list(map(tuple, self.inputs)), list(map(tuple, self.outputs))

    @staticmethod
    def sized(inputs: int, outputs: int) -> "QuantParamHolder":
        return QuantParamHolder([_UNSET] * inputs, [_UNSET] * outputs)

    @staticmethod
    def of(op: Operator, *, huffman: bool = False) -> "QuantParamHolder":
        """Collect the parameters of an operator of a quantized model."""
        integers = [t for t in (*op.operands, *op.outputs) if t.is_quantized]
        quant_type = QuantType.QUANT_WEIGHT if integers else QuantType.QUANT_NONE
        if any(not tensor.is_constant for tensor in integers):
            quant_type = QuantType.QUANT_ALL
        slots = list(map(_slot, op.inputs)), list(map(_slot, op.outputs))
        return QuantParamHolder(*slots, quant_type, huffman)

    def set_input_quant_param(self, index: int, params: Iterable[QuantParam]) -> None:
        _put(self.inputs, index, params)

    def set_output_quant_param(self, index: int, params: Iterable[QuantParam]) -> None:
        _put(self.outputs, index, params)

    def is_input_quant_params_inited(self) -> bool:
        return bool(self.inputs) and all(map(_inited, self.inputs))

    def is_output_quant_params_inited(self) -> bool:
        return bool(self.outputs) and all(map(_inited, self.outputs))

    def is_input_exist_inited(self) -> bool:
        return any(map(_inited, self.inputs))

    def is_output_exist_inited(self) -> bool:
        return any(map(_inited, self.outputs))

    def check_init(self, index: int, *, is_input: bool) -> bool:
        slots = self.inputs if is_input else self.outputs
        return 0 <= index < len(slots) and _inited(slots[index])

    def clear_quant_params(self) -> None:
        self.inputs, self.outputs, self.quant_type = [], [], QuantType.QUANT_NONE

    def to_json(self) -> dict[str, Any]:
        return {
            "quant_type": self.quant_type.name,
            "enable_huffman_code": self.enable_huffman_code,
            "inputs": list(map(_columns, self.inputs)),
            "outputs": list(map(_columns, self.outputs)),
        }


def _columns(slot: Sequence[QuantParam]) -> dict[str, Any]:
    """Write a slot as lists by channel, with what its channels share given once."""
    if not slot or not slot[0].inited:
        return {"inited": False}
    if slot[0].block_size:
        return {key: getattr(slot[0], key) for key in ("inited", "num_bits", "block_size")}
    scale, zero_point, low, high, *_ = zip(*slot, strict=True)
    ends = {"min": low, "max": high} if any(low) or any(high) else {}
    shared = {key: getattr(slot[0], key) for key in ("inited", "num_bits", "narrow_range")}
    return {**shared, "scale": scale, "zero_point": zero_point, **ends}


def quant_params(model: Model, *, huffman: bool) -> str:
    """Return the text of quant_params.json, with one line for each operator."""
    rows = (
        json.dumps({"subgraph": index, "name": op.name, "code": op.label, **holder.to_json()})
        for index, graph in enumerate(model.graphs)
        for op in graph.operators
        for holder in [QuantParamHolder.of(op, huffman=huffman)]
    )
    return '{"operators": [\n' + ",\n".join(rows) + "\n]}\n"
