"""Operators and their options."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from pipeline.graph.tensor import Tensor

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


class Activation(IntEnum):
    """The schemas' fused activation functions."""

    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3
    TANH = 4
    SIGN_BIT = 5


@dataclass(frozen=True, slots=True)
class Options:
    """An options table: its name and fields as LiteRT's schema spells them."""

    table: str
    fields: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Operator:
    """A node of a graph. An omitted optional input is None."""

    code: str
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Options | None = None
    layer: str = ""
    """The name that configs use: unique in a loaded model, and kept by what replaces it."""
    version: int = 1
    custom_code: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Schema fields that only the reader and the writer understand."""

    def __repr__(self) -> str:
        return f"{self.label} {self.layer or self.name!r}"

    @property
    def name(self) -> str:
        """ONE's name for a layer: that of its first output."""
        return self.outputs[0].name if self.outputs else ""

    @property
    def label(self) -> str:
        return self.code if self.custom_code is None else f"CUSTOM({self.custom_code})"

    @property
    def sources(self) -> list[Tensor]:
        """The inputs that are present."""
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def activation(self) -> Activation:
        return Activation(self.option("fusedActivationFunction", 0))

    @property
    def subgraphs(self) -> list[int]:
        """The indices of the graphs that this operator runs."""
        fields = self.options.fields if self.options else {}
        return [index for key, index in fields.items() if key.endswith("SubgraphIndex")]

    def input(self, index: int | None) -> Tensor | None:
        return self.inputs[index] if index is not None and index < len(self.inputs) else None

    def option(self, name: str, default: Any = None) -> Any:
        return self.options.fields.get(name, default) if self.options else default

    def with_options(self, **fields: Any) -> "Operator":
        assert self.options is not None
        return replace(self, options=Options(self.options.table, {**self.options.fields, **fields}))

    def with_inputs(self, changes: Mapping[int, Tensor]) -> "Operator":
        count = max(len(self.inputs), max(changes, default=-1) + 1)
        return replace(self, inputs=tuple(changes.get(i, self.input(i)) for i in range(count)))

    def rewired(self, changes: Mapping[Tensor, Tensor]) -> "Operator":
        """This operator with some of its tensors exchanged."""
        inputs = tuple(t and changes.get(t, t) for t in self.inputs)
        outputs = tuple(changes.get(t, t) for t in self.outputs)
        if inputs == self.inputs and outputs == self.outputs:
            return self
        return replace(self, inputs=inputs, outputs=outputs)

    @property
    def macs(self) -> int:
        """Multiply-accumulates in one run."""
        match self.code:
            case "CONV_2D" | "FULLY_CONNECTED":
                return self.outputs[0].size * math.prod(self.sources[1].shape[1:])
            case "DEPTHWISE_CONV_2D":
                return self.outputs[0].size * math.prod(self.sources[1].shape[1:3])
            case "TRANSPOSE_CONV":
                return self.sources[2].size * math.prod(self.sources[1].shape[:3])
            case "BATCH_MATMUL":
                depth = self.sources[0].shape[-2:] or (1, 1)
                return self.outputs[0].size * depth[0 if self.option("adjX") else -1]
        return 0
