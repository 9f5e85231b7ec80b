"""A target: the types that a family of runtimes computes, and its operator table."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import auto
from typing import NamedTuple

from pipeline.choice import Choice
from pipeline.errors import UserError
from pipeline.graph import DType, Format, Operator
from pipeline.graph.operator import Activation
from pipeline.targets.rule import LAYERS, Rule


class Granularity(Choice):
    """Whether weights have one scale, or one for each output channel."""

    layer = auto()
    channel = auto()


class Precision(NamedTuple):
    """How one operator computes."""

    dtype: DType
    weights: DType
    granularity: Granularity = Granularity.channel

    def __str__(self) -> str:
        return str(self.dtype) + (f"/{self.weights}" if self.weights is not self.dtype else "")


FLOAT = Precision(DType.float32, DType.float32)


@dataclass(frozen=True)
class Target:
    name: str
    format: Format
    runtimes: str
    rules: Mapping[str, Rule]
    weights: Mapping[DType, DType]
    """The activation types, the narrow one first, each with the type of its weights."""
    granularities: Mapping[DType, tuple[Granularity, ...]]
    """What each activation type allows, the default first."""
    borders: tuple[DType, ...]
    """The types that the model's float inputs and outputs may take."""
    wide_accumulator_bits: int = 64

    @property
    def narrow(self) -> DType:
        return next(iter(self.weights))

    @property
    def native(self) -> bool:
        """Whether LiteRT runs this target's files as they are."""
        return self.format is Format.tflite

    @property
    def takes_int4(self) -> bool:
        return any(rule.int4 for rule in self.rules.values())

    def precision(
        self, dtype: DType, granularity: Granularity | None = None, weight_bits: int = 8
    ) -> Precision:
        """The precision that these settings mean, if this target has it."""
        if dtype is DType.float32:
            return FLOAT
        if dtype not in self.weights:
            raise UserError(
                f"target={self.name} has no {dtype} activations. "
                f"Use {' or '.join(map(str, self.weights))}."
            )
        allowed = self.granularities[dtype]
        if granularity not in (None, *allowed):
            raise UserError(
                f"target={self.name} has no {dtype} with granularity {granularity}. "
                f"Use {' or '.join(map(str, allowed))}."
            )
        if weight_bits not in (4, 8):
            raise UserError(f"weight_bits is {weight_bits}. Use 8 or 4.")
        if weight_bits == 4 and not self.takes_int4:
            raise UserError(
                f"target={self.name} cannot run 4-bit weights under integer activations. "
                "Use weight_bits=8, target=litert, or quantize=QuantizeWeights."
            )
        weights = DType.int4 if weight_bits == 4 else self.weights[dtype]
        return Precision(dtype, weights, granularity or allowed[0])

    def rule(self, op: Operator) -> Rule | None:
        """The row for an operator, or None if it has no integer kernel."""
        rule = self.rules.get(op.code)
        if rule is None or (rule.accepts and not rule.accepts(op)):
            return None
        layer = LAYERS.get(op.code)
        stored = [op.input(i) for i in ((layer.weights, layer.bias) if layer else rule.affine)]
        if any(tensor and not tensor.is_constant for tensor in stored):
            return None
        if op.activation is Activation.TANH:
            return None if self.native else replace(rule, fixed=self.rules["TANH"].fixed)
        return rule

    def nearest(self, op: Operator, wanted: Precision) -> Precision:
        """What an operator runs in when `wanted` is asked for: never anything coarser."""
        rule = self.rule(op)
        if rule is None or wanted is FLOAT or not rule.runs(op, wanted.dtype.bits):
            return FLOAT
        if wanted.weights is DType.int4 and wanted.dtype.bits not in rule.int4:
            return wanted._replace(weights=self.weights[wanted.dtype])
        return wanted
