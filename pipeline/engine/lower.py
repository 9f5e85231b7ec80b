"""Lowers any model to a float LiteRT one that rounds wherever the original has a grid.

    CONV(uint8) -> t     =>     CONV(float) -> MUL -> ROUND -> MAXIMUM -> MINIMUM -> MUL -> t

XNNPACK runs all of these, so rounding costs a fraction of the float run, at any width.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pipeline.engine.circle_ops import LOWERINGS
from pipeline.graph import DType, Format, Graph, Grid, Model, Operator, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.operator import CONVERSIONS, Activation
from pipeline.plan.divisors import positive_divisors
from pipeline.targets.rule import LAYERS, NEED_BIAS

# LiteRT's resolver has no version 1 of these.
_FIRST_VERSION = {"BROADCAST_TO": 2}
_MOVING = ("PAD", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE")


def lower(model: Model, rounding: Mapping[Tensor, Grid] | None = None) -> Model:
    """`rounding` gives float tensors a grid too. One of int32 rounds without clipping."""
    graphs = tuple(_Lowering(graph, rounding or {}).run() for graph in model.graphs)
    return Model(graphs, Format.tflite)


def _as_float(tensor: Tensor) -> Tensor:
    if not tensor.is_quantized:
        return replace(tensor, grid=None, recorded=None)
    data = tensor.values if tensor.is_constant else None
    return replace(tensor, dtype=DType.float32, data=data, grid=None, recorded=None)


class _Lowering:
    def __init__(self, graph: Graph, rounding: Mapping[Tensor, Grid]) -> None:
        self.graph, self.b = graph, Builder()
        self.floats = {t: _as_float(t) for t in graph.tensors if t.grid or t.recorded}
        own = {t: t.grid for t in graph.activations if t.grid and t.is_quantized}
        self.grids = {**own, **rounding}
        # A plan guards its divisors, so grids that only preview one do too.
        self.positive = positive_divisors(graph) & rounding.keys() if rounding else set()
        for tensor in [op.outputs[0] for op in graph.operators if self.stays_on_grid(op)]:
            del self.grids[tensor]

    def stays_on_grid(self, op: Operator) -> bool:
        """Whether an operator only moves values that already lie on its output's grid."""
        if op.code not in _MOVING or op.outputs[0] not in self.grids:
            return False
        same = self.grids.get(op.sources[0]) == self.grids[op.outputs[0]]
        return same and (op.outputs[0] in self.positive) == (op.sources[0] in self.positive)

    def run(self) -> Graph:
        inputs = tuple(self.before_rounding(tensor) for tensor in self.graph.inputs)
        self.round(inputs, self.graph.inputs)
        for op in self.graph.operators:
            outputs = tuple(self.before_rounding(tensor) for tensor in op.outputs)
            sources = tuple(t and self.floats.get(t, t) for t in op.inputs)
            version = _FIRST_VERSION.get(op.code, 1)
            self.operator(replace(op, inputs=sources, outputs=outputs, version=version))
            self.round(outputs, op.outputs)
        outputs = tuple(self.floats.get(tensor, tensor) for tensor in self.graph.outputs)
        return Graph(inputs, outputs, tuple(self.b.operators))

    def before_rounding(self, tensor: Tensor) -> Tensor:
        return tensor.like("") if tensor in self.grids else self.floats.get(tensor, tensor)

    def round(self, raw: tuple[Tensor, ...], tensors: tuple[Tensor, ...]) -> None:
        for source, tensor in zip(raw, tensors, strict=True):
            if grid := self.grids.get(tensor):
                scale, zero = float(grid.scale[0]), int(grid.zero_point[0])
                low, high = grid.dtype.limits
                low = zero + 1 if tensor in self.positive else low
                steps = self.b.map("ROUND", self.b.map("MUL", source, 1 / scale))
                steps = self.b.map("MINIMUM", self.b.map("MAXIMUM", steps, low - zero), high - zero)
                self.b.map("MUL", steps, scale, into=self.floats.get(tensor, tensor))

    def operator(self, op: Operator) -> None:
        b = self.b
        if op.activation is Activation.TANH and "LSTM" not in op.code and "RNN" not in op.code:
            # LiteRT's kernels ignore a fused TANH.
            linear = op.outputs[0].like("")
            self.operator(replace(op.with_options(fusedActivationFunction=0), outputs=(linear,)))
            b.map("TANH", linear, into=op.outputs[0])
        elif op.code in CONVERSIONS and op.sources[0].is_float:
            b.map("MUL", op.sources[0], 1.0, into=op.outputs[0])
        elif op.code in LOWERINGS:
            LOWERINGS[op.code](b, op)
        elif op.code in LAYERS:
            b.operators.append(with_bias(op))
        else:
            b.operators.append(op)


def with_bias(op: Operator) -> Operator:
    """A layer with a bias for each channel, which LiteRT's convolutions need."""
    layer = LAYERS[op.code]
    bias, channels = op.input(layer.bias), op.sources[layer.weights].shape[layer.axis]
    if op.option("quantizedBiasType", DType.float32) is not DType.float32:
        op = op.with_options(quantizedBiasType=DType.float32)
    if bias is None and op.code not in NEED_BIAS:
        return op
    if bias is None or (bias.is_constant and bias.shape != (channels,)):
        values = np.broadcast_to(0 if bias is None else bias.values.reshape(-1), channels)
        return op.with_inputs({layer.bias: constant(f"{op.name}_bias", values.copy())})
    return op
