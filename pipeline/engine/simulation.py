"""Lowers any model to a float LiteRT one that rounds wherever the original has a grid.

    CONV(uint8) -> t     =>     CONV(float) -> QUANTIZE -> DEQUANTIZE -> t
    CONV(int16) -> t     =>     CONV(float) -> MUL -> ROUND -> MAXIMUM -> MINIMUM -> MUL -> t

XNNPACK runs all of these, so rounding costs a fraction of the float run, at any width.
A dynamic-range operator keeps its integer weights, so that the real kernel rounds its input.
"""

from collections.abc import Container, Mapping
from dataclasses import replace

from pipeline.analysis.divisors import positive_divisors
from pipeline.engine.loops import with_bounded_loops
from pipeline.graph import DType, Graph, Grid, Model, Operator, Tensor, Trait
from pipeline.graph.builder import Builder
from pipeline.graph.operator import Activation
from pipeline.rewrite.bias import with_bias
from pipeline.rewrite.circle_ops import LOWERINGS
from pipeline.util.mapped import Store

# LiteRT's resolver has no version 1 of these.
_FIRST_VERSION = {"BROADCAST_TO": 2}
# An end of a grid this many steps from zero is meant to clip nothing.
_OUT_OF_REACH = 2**30


def lower(model: Model, rounding: Mapping[Tensor, Grid] | None = None) -> Model:
    """Build the float model. `rounding` adds grids to float tensors; int32 ones do not clip."""
    dynamic = model.format.rounds_hybrid_inputs
    store = Store()
    graphs = tuple(_Lowering(x, rounding or {}, dynamic, store).run() for x in model.graphs)
    return with_bounded_loops(Model(graphs))


def _as_float(tensor: Tensor, store: Store) -> Tensor:
    if not tensor.is_quantized:
        return replace(tensor, grid=None, recorded=None)
    data = store.keep(tensor.values) if tensor.is_constant else None
    return replace(tensor, dtype=DType.float32, data=data, grid=None, recorded=None)


class _Lowering:
    def __init__(
        self, graph: Graph, rounding: Mapping[Tensor, Grid], dynamic: bool, store: Store
    ) -> None:
        self.graph, self.b, self.dynamic = graph, Builder(), dynamic
        read = (
            t for op in graph.operators for i, t in enumerate(op.inputs) if i not in self.kept(op)
        )
        needed = {*graph.activations, *graph.outputs, *read}
        marked = (t for t in graph.tensors if t.grid or t.recorded)
        self.floats = {t: _as_float(t, store) for t in marked if t in needed}
        own = {t: t.grid for t in graph.activations if t.grid and t.is_quantized}
        self.grids = {**own, **rounding}
        # A plan guards its divisors, so grids that only preview one do too.
        self.positive = positive_divisors(graph) & rounding.keys() if rounding else set()
        for tensor in [op.outputs[0] for op in graph.operators if self.stays_on_grid(op)]:
            del self.grids[tensor]

    def kept(self, op: Operator) -> Container[int]:
        """The positions of the weights that stay integers."""
        return op.matrices if self.dynamic and op.macs and op.outputs[0].is_float else ()

    def stays_on_grid(self, op: Operator) -> bool:
        """Whether an operator only moves values that already lie on its output's grid."""
        if not op.has(Trait.MOVES) or op.activation or op.outputs[0] not in self.grids:
            return False
        moved = [t for t in (*op.operands, op.outputs[0]) if t.is_float or t.is_quantized]
        return len({(self.grids.get(t), t in self.positive) for t in moved}) == 1

    def run(self) -> Graph:
        inputs = tuple(self.before_rounding(tensor) for tensor in self.graph.inputs)
        self.round(inputs, self.graph.inputs)
        for op in self.graph.operators:
            outputs = tuple(self.before_rounding(tensor) for tensor in op.outputs)
            kept = self.kept(op)
            operands = tuple(
                t if i in kept else t and self.floats.get(t, t) for i, t in enumerate(op.inputs)
            )
            version = _FIRST_VERSION.get(op.code, 1)
            self.operator(replace(op, inputs=operands, outputs=outputs, version=version))
            self.round(outputs, op.outputs)
        outputs = tuple(self.floats.get(tensor, tensor) for tensor in self.graph.outputs)
        return Graph(inputs, outputs, tuple(self.b.operators))

    def before_rounding(self, tensor: Tensor) -> Tensor:
        return tensor.like("") if tensor in self.grids else self.floats.get(tensor, tensor)

    def round(self, raw: tuple[Tensor, ...], tensors: tuple[Tensor, ...]) -> None:
        for unrounded, tensor in zip(raw, tensors, strict=True):
            if grid := self.grids.get(tensor):
                into = self.floats.get(tensor, tensor)
                self.onto(grid, unrounded, into, positive=tensor in self.positive)

    def onto(self, grid: Grid, values: Tensor, into: Tensor, *, positive: bool) -> None:
        b, (low, high) = self.b, grid.dtype.limits
        scale, zero = float(grid.scale[0]), int(grid.zero_point[0])
        if grid.dtype.bits == 8 and low <= zero <= high and not positive and values.size:
            integers = b.add("QUANTIZE", [values], values.like("", grid.dtype, grid))
            b.add("DEQUANTIZE", [integers], into)
            return
        steps = b.map("ROUND", b.map("MUL", values, 1 / scale))
        for code, end in (("MAXIMUM", 1 if positive else low - zero), ("MINIMUM", high - zero)):
            if abs(end) < _OUT_OF_REACH:
                steps = b.map(code, steps, end)
        b.map("MUL", steps, scale, into=into)

    def operator(self, op: Operator) -> None:
        b = self.b
        if op.activation is Activation.TANH and "LSTM" not in op.code and "RNN" not in op.code:
            # LiteRT's kernels ignore a fused TANH.
            linear = op.outputs[0].like("")
            self.operator(replace(op.with_options(fusedActivationFunction=0), outputs=(linear,)))
            b.map("TANH", linear, into=op.outputs[0])
        elif op.has(Trait.CONVERTS) and op.operands[0].is_float:
            b.map("MUL", op.operands[0], 1.0, into=op.outputs[0])
        elif op.code in LOWERINGS:
            parts = Builder(op.layer)
            LOWERINGS[op.code](parts, op)
            b.operators += parts.operators
        elif op.layout:
            b.operators.append(with_bias(op))
        else:
            b.operators.append(op)
