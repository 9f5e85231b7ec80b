"""What an operator costs in each mode, and what a conversion costs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from pipeline.graph import FLOAT, DType, Mode, Model, Operator, Tensor, Trait
from pipeline.graph.match import Matcher, matches, require
from pipeline.graph.mode import Compute, Level
from pipeline.rewrite.fusion import spatial_pad
from pipeline.targets import Target
from pipeline.targets.times import TimeTable

# The unit of `Costs` is one 8-bit multiply-accumulate. Wider activations cost this much.
_MAC = {8: 1.0, 16: 4.0, 32: 8.0}
_BIAS_BITS = {8: 32, 16: 64, 32: 32}
_INTEGER = {8: Mode(DType.int8, DType.int8), 16: Mode(DType.int16, DType.int8)}
_NO_TABLE = "CAST", "POW", "RELU_0_TO_1"
_CALL_MICROSECONDS = 0.4  # A call of a model that does nothing takes this long.


def stored_size(op: Operator, mode: Mode) -> int:
    """Count the bytes that an operator's float constants take in a mode."""
    constants = sum(tensor.size for tensor in op.operands if tensor.is_constant and tensor.is_float)
    matrices = map(op.input, op.matrices if op.macs or not mode.is_integer else ())
    weights = sum(tensor.size for tensor in matrices if tensor and tensor.is_float)
    # Beside weights, the rest is the bias, which has the accumulator's width.
    width = _BIAS_BITS[mode.activations.bits] if weights else mode.activations.bits
    return int(weights * mode.stored_bits + (constants - weights) * width) // 8


def conversion_of(code: str, tensor: Tensor) -> Operator:
    """An operator with one input and output of a tensor's shape, for looking up its cost."""
    return Operator(code, (tensor.like(""),), (tensor.like(""),))


@dataclass(frozen=True)
class Costs:
    """Counts work on any hardware: arithmetic by its width, plus each byte that is moved."""

    is_time: ClassVar[bool] = False
    """Whether the unit is the microsecond."""
    figure: ClassVar[str | None] = None
    """The name under which `figures` gives the total, if that predicts something real."""

    def operator(self, op: Operator, mode: Mode) -> float:
        moved = sum(t.size for t in (*op.operands, *op.outputs) if t.is_float and not t.is_constant)
        traffic = moved * mode.activations.bits / 8 + stored_size(op, mode)
        return op.macs * _MAC[mode.activations.bits] + traffic

    def conversion(self, tensor: Tensor, bits: int) -> float:
        """The cost of giving a tensor this width, for readers that differ from its producer."""
        return 3 * tensor.size

    def table_saving(self, op: Operator) -> float:
        """What a float operator and its conversions cost less if its neighbours have 8 bits."""
        return 0.0

    def within(self, model: Model) -> "Costs":
        """These costs for the operators of one model, whose neighbours may change them."""
        return self

    def total(self, model: Model, target: Target) -> float:
        """The cost of one run of a float model or a result. Each graph counts once."""
        costs, total = self.within(model), 0.0
        for op in model.operators:
            if op.outputs and not all(tensor.is_constant for tensor in op.operands):
                converts = op.has(Trait.CONVERTS)
                total += costs.converter(op) if converts else costs.operator(op, target.mode_of(op))
        islands = (op for graph in model.graphs for op in matches(graph, _island))
        return total - sum(map(self.table_saving, islands))

    def figures(self, model: Model, target: Target) -> dict[str, float]:
        """The total, as result.json reports it."""
        unit = 1e3 if self.is_time else 1
        return {self.figure: self.total(model, target) / unit} if self.figure else {}

    def converter(self, op: Operator) -> float:
        """The cost of a QUANTIZE or a DEQUANTIZE in a result."""
        return self.conversion(op.outputs[0], op.outputs[0].dtype.bits)


@dataclass(frozen=True)
class Times(Costs):
    """Predicts microseconds on a target's runtime."""

    is_time = True
    figure = "predicted_ms"
    table: TimeTable = field(repr=False)
    measured: Mapping[str, Mapping[Level, float]] = field(default_factory=dict)
    """The times of `job=profile`, by `shaped_name` and level. They override the table's."""
    factor: float = 1.0
    """How many times as long the profiled machine takes as the table's."""
    pads: Mapping[Tensor, Operator] = field(default_factory=dict, repr=False)
    """By output, each PAD that the runtime merges into a convolution of the same type."""

    def within(self, model: Model) -> "Times":
        pads = (pad for graph in model.graphs for pad in matches(graph, spatial_pad))
        return replace(self, pads={pad.outputs[0]: pad for pad in pads})

    def alone(self, op: Operator, mode: Mode) -> float:
        known = self.measured.get(shaped_name(op), {}) if self.measured else {}
        level = 32 if mode.compute is Compute.float else mode.level
        return known.get(level, self.factor * self.table.microseconds(op, mode))

    def operator(self, op: Operator, mode: Mode) -> float:
        if not op.outputs or op.outputs[0] in self.pads:
            return 0.0
        # A dynamic-range kernel converts its input first, which keeps the PAD before it apart.
        apart = self.pad_time(op.data_input) if mode.compute is Compute.dynamic else 0.0
        return self.alone(op, mode) + apart

    def table_saving(self, op: Operator) -> float:
        """XNNPACK makes one lookup table of a function of one value and its two conversions."""
        flowing = [tensor for tensor in op.operands if tensor.size > 1 or not tensor.is_constant]
        if len(flowing) != 1 or not op.has(Trait.ELEMENTWISE) or op.code in _NO_TABLE:
            return 0.0
        apart = self.alone(op, FLOAT) + sum(self.conversion(flowing[0], bits) for bits in (8, 32))
        return max(apart - self.alone(conversion_of("LOGISTIC", flowing[0]), _INTEGER[8]), 0)

    def total(self, model: Model, target: Target) -> float:
        return super().total(model, target) + _CALL_MICROSECONDS

    def pad_time(self, tensor: Tensor) -> float:
        return self.alone(self.pads[tensor], FLOAT) if tensor in self.pads else 0.0

    def conversion(self, tensor: Tensor, bits: int) -> float:
        steps = {8: [("QUANTIZE", 8)], 16: [("DEQUANTIZE", 8), ("QUANTIZE", 16)]}
        times = (
            self.alone(conversion_of(code, tensor), _INTEGER[n])
            for code, n in steps.get(bits, [("DEQUANTIZE", 8)])
        )
        return sum(times) + self.pad_time(tensor)

    def converter(self, op: Operator) -> float:
        wide = any(tensor.dtype is DType.int16 for tensor in (*op.operands, *op.outputs))
        return self.alone(op, _INTEGER[16 if wide else 8])


def _island(match: Matcher, op: Operator) -> Operator:
    """Match a float operator that lies alone between a DEQUANTIZE and a QUANTIZE of 8 bits."""
    flowing = [tensor for tensor in op.operands if not tensor.is_constant]
    require(len(flowing) == len(op.outputs) == 1 and match.sole_reader(flowing[0]))
    before = match.producer(flowing[0], "DEQUANTIZE").operands[0]
    after = match.sole_reader(op.outputs[0], "QUANTIZE").outputs[0]
    require(before.dtype.bits == after.dtype.bits == 8)
    return op


def shaped_name(op: Operator) -> str:
    """Name an operator by its type and shapes, such as `ADD 1x8 1x8 -> 1x8`."""
    inputs = op.operands[: op.layout.bias if op.layout else 3]
    shapes = ["x".join(map(str, t.shape)) or "1" for t in (*inputs, *op.outputs[:1])]
    return " ".join([op.code, *shapes[:-1], "->", shapes[-1]])
