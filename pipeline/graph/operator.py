"""Operators and their options."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from pipeline.graph.ops import OPS, UNKNOWN, Layout, OpInfo, Trait
from pipeline.graph.tensor import Tensor
from pipeline.util.names import short_name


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
    """An operator is a node of a graph. An omitted optional input is None."""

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
    originals: tuple["Operator", ...] = ()
    """The source's operators that this one stands for after rewrites. It takes their settings."""

    def __repr__(self) -> str:
        return f"{self.label} {self.layer or self.name!r}"

    def __str__(self) -> str:
        return f"{self.label} {short_name(self.layer or self.name)!r}"

    @property
    def name(self) -> str:
        """ONE names a layer after its first output."""
        return self.outputs[0].name if self.outputs else ""

    @property
    def label(self) -> str:
        return self.code if self.custom_code is None else f"CUSTOM({self.custom_code})"

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def activation(self) -> Activation:
        return Activation(self.option("fusedActivationFunction", 0))

    @property
    def subgraph_options(self) -> dict[str, int]:
        """The options that hold the index of a graph which this operator runs."""
        fields = self.options.fields if self.options else {}
        return {key: index for key, index in fields.items() if key.endswith("SubgraphIndex")}

    @property
    def subgraphs(self) -> list[int]:
        return list(self.subgraph_options.values())

    def standing_for(self, *replaced: "Operator") -> "Operator":
        originals = (original for op in replaced for original in op.originals or (op,))
        return replace(self, originals=tuple(dict.fromkeys(originals)))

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
    def info(self) -> OpInfo:
        return OPS.get(self.code, UNKNOWN)

    def has(self, trait: Trait) -> bool:
        return trait in self.info.traits

    @property
    def macs(self) -> int:
        """The multiply-accumulates of one run."""
        return self.info.macs(self) if self.info.macs else 0

    @property
    def layout(self) -> Layout | None:
        """Where a weighted operator has its data, weights and bias. None for any other."""
        return self.info.layout

    @property
    def data_input(self) -> Tensor:
        return self.operands[self.layout.data if self.layout else 0]

    @property
    def weights_index(self) -> int:
        """The position of a lookup's table, or else of the operator's first weights."""
        return 1 if self.info.table is None else self.info.table

    @property
    def weights(self) -> Tensor:
        return self.operands[self.weights_index]

    @property
    def matrices(self) -> dict[int, int | None]:
        """The positions of its constant weights or table, each with its channel axis, if any."""
        if self.layout or self.info.table is not None:
            axes: Mapping[int, int | None] = {self.weights_index: self.channel_axis}
        else:
            axes = self.info.matrices(self) if self.info.matrices else {}
        present = {i: axis for i, axis in axes.items() if self.input(i)}
        constants = all(t.is_constant for i, t in enumerate(self.inputs) if t and i in present)
        return present if constants else {}

    @property
    def has_weights(self) -> bool:
        return bool(self.matrices)

    @property
    def bias(self) -> Tensor | None:
        return self.input(self.layout and self.layout.bias)

    @property
    def channel_axis(self) -> int:
        """The axis of the weights that runs over the output channels, or a table's rows."""
        return self.layout.axis if self.layout else 0

    def with_weights(self, weights: Tensor | None, bias: Tensor | None = None) -> "Operator":
        """This operator with other weights or another bias. None keeps what it has."""
        changes = {self.weights_index: weights} if weights else {}
        changes |= {self.layout.bias: bias} if self.layout and bias else {}
        return self.with_inputs(changes)

    def with_cast_types(self) -> "Operator":
        """Make a CAST's options name the types that its tensors now have."""
        if self.code != "CAST" or not self.options:
            return self
        return self.with_options(
            inDataType=self.operands[0].dtype, outDataType=self.outputs[0].dtype
        )
