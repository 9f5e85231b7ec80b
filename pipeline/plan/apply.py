"""Turns a plan into a model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from pipeline.analysis.divisors import divisor_index
from pipeline.analysis.range_clamping import MASK_FACTOR
from pipeline.graph import Array, Graph, Grid, Model, Operator, Tensor, constant
from pipeline.graph.arithmetic import round_bias, round_onto
from pipeline.graph.operator import Activation
from pipeline.graph.tensor import ends, stored
from pipeline.plan.conversions import Inserter
from pipeline.plan.divisor_guard import least_divisor
from pipeline.plan.plan import Plan, Value
from pipeline.plan.weights import RoundedWeights, require_finite, without_overflow
from pipeline.targets import Kernel


def apply(plan: Plan) -> Model:
    """Build the model that a plan describes, in its target's form."""
    return plan.scheme.target.export(assembled(plan))


def assembled(plan: Plan) -> Model:
    """The plan's model before the target's rewrites, with an operator for each float one."""
    weights = _stored_weights(plan)
    graphs = [_Builder(plan, graph, weights).build() for graph in plan.model.graphs]
    return replace(plan.model.with_graphs(graphs), format=plan.scheme.target.format)


def _stored_weights(plan: Plan) -> dict[Operator, RoundedWeights]:
    """Settle the weights for the file. A shared buffer gets one grid that suits all its uses."""
    scheme, biases = plan.scheme, {}
    safe: dict[int, Tensor] = {}
    for op, rounded in plan.weights.items():
        key = id(rounded.weights.data)
        rounded = replace(rounded, weights=safe.setdefault(key, rounded.weights))
        if op in plan.kernels and op.layout:
            data, output = plan.data(op)[op.layout.data].grid, plan.outputs(op)[0].grid
            assert data and output
            if rounded.bias is None and plan.kernels[op].needs_bias:
                rounded = replace(rounded, bias=np.zeros(op.weights.shape[op.channel_axis], "f4"))
            if not scheme.one_compatible and op.activation is not Activation.TANH:
                rounded = _within_reach(rounded, op.channel_axis, data, output)
            if rounded.bias is not None:
                require_finite(op.bias or op.outputs[0], rounded.bias)
            bits = scheme.target.accumulator_bits[data.dtype.bits]
            safe[key] = without_overflow(rounded, op.channel_axis, data, bits)
        biases[op] = rounded.bias

    @cache
    def final(weights: Tensor) -> Tensor:
        shared = safe[id(weights.data)]
        recorded = shared.recorded if scheme.save_min_max or scheme.weights_stay_float else None
        return replace(weights, data=shared.data, grid=shared.grid, recorded=recorded)

    return {op: RoundedWeights(final(x.weights), biases[op]) for op, x in plan.weights.items()}


class _Builder(Inserter):
    def __init__(
        self, plan: Plan, graph: Graph, weights: Mapping[Operator, RoundedWeights]
    ) -> None:
        super().__init__(graph, plan.scheme.target)
        self.plan, self.graph, self.weights = plan, graph, weights
        self.real_weights = cache(self.dequantized)
        self.tensors: dict[Value, Tensor] = {}

    def build(self) -> Graph:
        plan = self.plan
        inputs = tuple(self.tensor(plan.made[tensor]) for tensor in self.graph.inputs)
        for op in self.graph.operators:
            self.operators.append(self.operator(op))
        outputs = tuple(map(self.tensor, plan.results[self.graph]))
        graph = Graph(inputs, outputs, tuple(self.operators), self.graph.name)
        return self.with_output_names(graph) if self.target.keeps_output_names else graph

    def with_output_names(self, graph: Graph) -> Graph:
        """Give converted outputs the source's names, so that the file drops in for it."""
        renamed, outputs = {}, graph.outputs
        for value, output in zip(self.plan.results[self.graph], outputs, strict=True):
            made = self.tensor(value.origin)
            if made not in outputs and value.tensor not in self.graph.inputs:
                renamed[made] = replace(made, name=self.unique(f"{made.name}_{made.dtype}"))
                renamed[output] = replace(output, name=made.name)
        return graph.rewired(renamed)

    def tensor(self, value: Value) -> Tensor:
        if value not in self.tensors:
            make = self.converted if value.converted_from else self.plain
            self.tensors[value] = make(value)
        return self.tensors[value]

    def recorded(self, value: Value) -> tuple[Array, Array] | None:
        return ends(value.span) if self.plan.scheme.save_min_max and value.grid else None

    def plain(self, value: Value) -> Tensor:
        tensor, grid = value.tensor, value.grid
        if grid is None:
            # As in ONE, QuantizeWeights leaves the ranges that a model has recorded.
            erases = self.plan.ranges.observed or self.plan.scheme.weights_stay_float
            stale = erases and tensor.is_float and (tensor.grid or tensor.recorded)
            return replace(tensor, grid=None, recorded=None) if stale else tensor
        data = value.integers
        if data is None and value.real is not None:
            data = round_onto(value.real, grid)
        return replace(
            tensor, dtype=grid.dtype, grid=grid, data=data, recorded=self.recorded(value)
        )

    def converted(self, value: Value) -> Tensor:
        assert value.converted_from is not None
        before = self.tensor(value.converted_from)
        if value.grid == value.converted_from.grid:
            return before
        code = "QUANTIZE" if value.grid else "DEQUANTIZE"
        made = before.like(self.unique(f"{before.name}_{code.title()}"), value.dtype, value.grid)
        made = replace(made, recorded=self.recorded(value))
        peak = self.plan.peaks.get(value.tensor, 0.0)
        through_float = self.plan.scheme.allow_float and not self.target.mixed_conversions
        if through_float and before.grid and made.grid and before.dtype is not made.dtype:
            peak, before = max(map(abs, before.grid.span)), self.dequantized(before)
        self.convert(before, made, peak)
        return made

    def operator(self, op: Operator) -> Operator:
        plan = self.plan
        made = replace(
            op,
            inputs=tuple(self.tensor(value) if value else None for value in plan.uses[op]),
            outputs=tuple(self.tensor(plan.made[tensor]) for tensor in op.outputs),
        )
        index = divisor_index(op) if not plan.scheme.one_compatible else None
        if index is not None and (least := least_divisor(plan, self.graph, op)):
            made = made.with_inputs({index: self.bound(made.operands[index], "MAXIMUM", least)})
        kernel = self.target.kernel(op, plan.modes[op])
        if op in self.weights:
            made = self.with_weights(made, op, kernel)
        for index, tensor in plan.matrices.get(op, {}).items():
            made = made.with_inputs({index: self.fed(tensor, kernel)})
        made = made.with_cast_types() if kernel else made
        return kernel.adjust(made) if kernel and kernel.adjust else made

    def with_weights(self, op: Operator, original: Operator, kernel: Kernel | None) -> Operator:
        """Give a rebuilt operator the rounded weights and bias that were planned for it."""
        weights, values, bias = self.weights[original].weights, self.weights[original].bias, None
        if values is not None and op.layout:
            bias = original.bias or constant(f"{op.name}_bias", values)
            data = op.inputs[op.layout.data]
            if data and data.is_quantized and data.grid and weights.grid:
                bias = stored(bias, *round_bias(values, data.grid, weights.grid))
            elif values is not bias.data:
                bias = constant(bias.name, values)
        return op.with_weights(self.fed(weights, kernel), bias)

    def fed(self, weights: Tensor, kernel: Kernel | None) -> Tensor:
        return self.real_weights(weights) if kernel and kernel.dequantizes else weights


def _within_reach(rounded: RoundedWeights, axis: int, data: Grid, output: Grid) -> RoundedWeights:
    """Pull in a bias, such as a mask, that saturates its channel whatever the input."""
    low, high = output.span
    if rounded.bias is None or not np.abs(rounded.bias).max() > MASK_FACTOR * (high - low):
        return rounded
    weights = np.moveaxis(rounded.weights.values, axis, 0)
    reach = max(map(abs, data.span)) * np.abs(weights).reshape(len(weights), -1).sum(1)
    return replace(rounded, bias=np.clip(rounded.bias, low - reach, high + reach).astype("f4"))
