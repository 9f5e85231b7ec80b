"""Turns a plan into an integer model."""

from dataclasses import replace

import numpy as np

from pipeline.engine.lower import with_bias
from pipeline.graph import Array, DType, Graph, Grid, Model, Operator, Options, Tensor, constant
from pipeline.graph.operator import Activation
from pipeline.graph.tensor import ends
from pipeline.plan.arithmetic import round_bias, round_onto
from pipeline.plan.conversions import Inserter
from pipeline.plan.divisors import divisor_index, least_divisor
from pipeline.plan.limits import MASK_FACTOR
from pipeline.plan.plan import Plan, Value
from pipeline.plan.weights import Fit, require_finite, stored, without_overflow
from pipeline.targets.rule import LAYERS, NEED_BIAS
from pipeline.targets.versions import integer_version

# Metadata that refers to tensors and operators by their index in the source.
_INDEXED_METADATA = ("OfflineMemoryAllocation", "ONE_op_table", "ONE_source_table")


def apply(plan: Plan) -> Model:
    graphs = [_Builder(plan, graph).build() for graph in plan.model.graphs]
    return replace(
        plan.model.with_graphs(graphs),
        format=plan.scheme.target.format,
        metadata=tuple(entry for entry in plan.model.metadata if entry[0] not in _INDEXED_METADATA),
    )


class _Builder(Inserter):
    def __init__(self, plan: Plan, graph: Graph) -> None:
        super().__init__(graph, plan.scheme.target)
        self.plan, self.graph = plan, graph
        self.tensors: dict[Value, Tensor] = {}

    def build(self) -> Graph:
        plan = self.plan
        inputs = tuple(self.tensor(plan.made[tensor]) for tensor in self.graph.inputs)
        for op in self.graph.operators:
            self.operators.append(self.operator(op))
        outputs = tuple(map(self.tensor, plan.results[self.graph]))
        graph = Graph(inputs, outputs, tuple(self.operators), self.graph.name)
        return graph.rewired(self.output_names(outputs)) if self.target.native else graph

    def output_names(self, outputs: tuple[Tensor, ...]) -> dict[Tensor, Tensor]:
        """Give converted outputs the source's names, so that the file drops in for it."""
        renamed = {}
        for value, output in zip(self.plan.results[self.graph], outputs, strict=True):
            made = self.tensor(value.origin)
            if made not in outputs and value.tensor not in self.graph.inputs:
                renamed[made] = replace(made, name=self.unique(f"{made.name}_{made.dtype}"))
                renamed[output] = replace(output, name=made.name)
        return renamed

    def tensor(self, value: Value) -> Tensor:
        if value not in self.tensors:
            self.tensors[value] = self.converted(value) if value.source else self.plain(value)
        return self.tensors[value]

    def recorded(self, value: Value) -> tuple[Array, Array] | None:
        return ends(value.span) if self.plan.scheme.save_min_max and value.grid else None

    def plain(self, value: Value) -> Tensor:
        tensor, grid = value.tensor, value.grid
        if grid is None:
            stale = tensor.is_float and (tensor.grid or tensor.recorded)
            return replace(tensor, grid=None, recorded=None) if stale else tensor
        data = value.integers
        if data is None and value.real is not None:
            data = round_onto(value.real, grid)
        return replace(
            tensor, dtype=grid.dtype, grid=grid, data=data, recorded=self.recorded(value)
        )

    def converted(self, value: Value) -> Tensor:
        assert value.source is not None
        source = self.tensor(value.source)
        if value.grid == value.source.grid:
            return source
        code = "QUANTIZE" if value.grid else "DEQUANTIZE"
        made = source.like(self.unique(f"{source.name}_{code.title()}"), value.dtype, value.grid)
        made = replace(made, recorded=self.recorded(value))
        self.convert(source, made, self.plan.peaks.get(value.tensor, 0.0))
        return made

    def operator(self, op: Operator) -> Operator:
        plan = self.plan
        made = replace(
            op,
            inputs=tuple(self.tensor(value) if value else None for value in plan.uses[op]),
            outputs=tuple(self.tensor(plan.made[tensor]) for tensor in op.outputs),
        )
        index = divisor_index(op) if plan.scheme.guarded else None
        if index is not None and (least := least_divisor(plan, self.graph, op)):
            made = made.with_inputs({index: self.bound(made.sources[index], "MAXIMUM", least)})
        if op not in plan.rules:
            return with_bias(made) if self.target.native and op.code in LAYERS else made
        if op in plan.fits:
            made = self.with_weights(op, made)
        if op.code == "CAST" and op.options:
            made = made.with_options(
                inDataType=made.sources[0].dtype, outDataType=made.outputs[0].dtype
            )
        if not self.target.native:
            return made
        if op.code in ("ADD", "SUB") and made.outputs[0].dtype is DType.int16:
            options = made.options or Options(f"{op.code.title()}Options")
            made = replace(made, options=options).with_options(potScaleInt16=False)
        return replace(made, version=integer_version(made, plan.rules[op]))

    def with_weights(self, op: Operator, made: Operator) -> Operator:
        layer, fit = LAYERS[op.code], self.plan.fits[op]
        source, output = made.input(layer.source), made.outputs[0]
        assert source and source.grid and output.grid
        wide = source.dtype.bits == 16
        bits = self.target.wide_accumulator_bits if wide else 32
        if fit.bias is None and self.target.native and (wide or op.code in NEED_BIAS):
            # Without a bias, a 16x8 FULLY_CONNECTED adds up in 32 bits.
            fit = replace(fit, bias=np.zeros(fit.weights.shape[layer.axis], np.float32))
        if self.plan.scheme.guarded and op.activation is not Activation.TANH:
            fit = _within_reach(fit, layer.axis, source.grid, output.grid)
        if fit.bias is not None:
            bias = op.input(layer.bias) or constant(f"{op.name}_bias", fit.bias)
            require_finite(bias, fit.bias)
        weights = without_overflow(fit, layer.axis, source.grid, bits)
        if weights.recorded and not self.plan.scheme.save_min_max:
            weights = replace(weights, recorded=None)
        inputs = {layer.weights: weights}
        if fit.bias is not None:
            assert weights.grid
            inputs[layer.bias] = stored(bias, *round_bias(fit.bias, source.grid, weights.grid))
            if self.target.native and wide and op.options:
                made = made.with_options(quantizedBiasType=DType.int64)
        return made.with_inputs(inputs)


def _within_reach(fit: Fit, axis: int, source: Grid, output: Grid) -> Fit:
    """Pull in a bias, such as a mask, that saturates its channel whatever the input."""
    low, high = output.span
    if fit.bias is None or not np.abs(fit.bias).max() > MASK_FACTOR * (high - low):
        return fit
    weights = np.moveaxis(fit.weights.values, axis, 0)
    reach = max(map(abs, source.span)) * np.abs(weights).reshape(len(weights), -1).sum(1)
    return replace(fit, bias=np.clip(fit.bias, low - reach, high + reach).astype(np.float32))
