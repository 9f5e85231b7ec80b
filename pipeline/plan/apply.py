"""Turns a plan into an integer model."""

from collections import Counter
from dataclasses import replace

from pipeline.graph import Array, DType, Graph, Model, Operator, Tensor, constant
from pipeline.graph.tensor import ends
from pipeline.plan.arithmetic import round_bias, round_onto
from pipeline.plan.divisors import DIVISORS, least_divisor
from pipeline.plan.plan import Plan, Value
from pipeline.plan.weights import require_finite, stored, without_overflow
from pipeline.targets.rule import LAYERS
from pipeline.targets.versions import conversion_version, integer_version

# Metadata that refers to tensors and operators by their index in the source.
_INDEXED_METADATA = ("OfflineMemoryAllocation", "ONE_op_table", "ONE_source_table")


def apply(plan: Plan) -> Model:
    graphs = [_Builder(plan, graph).build() for graph in plan.model.graphs]
    return replace(
        plan.model.with_graphs(graphs),
        format=plan.scheme.target.format,
        metadata=tuple(entry for entry in plan.model.metadata if entry[0] not in _INDEXED_METADATA),
    )


class _Builder:
    def __init__(self, plan: Plan, graph: Graph) -> None:
        self.plan, self.graph, self.target = plan, graph, plan.scheme.target
        self.tensors: dict[Value, Tensor] = {}
        self.operators: list[Operator] = []
        self.names = Counter(tensor.name for tensor in graph.tensors)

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

    def unique(self, name: str) -> str:
        self.names[name] += 1
        return name if self.names[name] == 1 else self.unique(f"{name}_{self.names[name]}")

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
        version = conversion_version(source, made) if self.target.native else 1
        self.operators.append(Operator(code, (source,), (made,), version=version))
        return made

    def operator(self, op: Operator) -> Operator:
        plan = self.plan
        made = replace(
            op,
            inputs=tuple(self.tensor(value) if value else None for value in plan.uses[op]),
            outputs=tuple(self.tensor(plan.made[tensor]) for tensor in op.outputs),
        )
        if plan.scheme.guarded and (least := least_divisor(plan, self.graph, op)):
            index = DIVISORS[op.code]
            made = made.with_inputs({index: self.at_least(made.sources[index], least)})
        if op not in plan.rules:
            return made
        if op in plan.fits:
            made = self.with_weights(op, made)
        if op.code == "CAST" and op.options:
            made = made.with_options(
                inDataType=made.sources[0].dtype, outDataType=made.outputs[0].dtype
            )
        if not self.target.native:
            return made
        if op.code in ("ADD", "SUB") and op.options and made.outputs[0].dtype is DType.int16:
            made = made.with_options(potScaleInt16=False)
        return replace(made, version=integer_version(made, plan.rules[op]))

    def at_least(self, source: Tensor, least: float) -> Tensor:
        floor = constant(self.unique(f"{source.name}_least"), least)
        made = source.like(self.unique(f"{source.name}_nonzero"), source.dtype, source.grid)
        if source.grid:
            floor = stored(floor, round_onto(floor.values, source.grid), source.grid)
        op = Operator("MAXIMUM", (source, floor), (made,))
        rule = self.target.rule(op)
        if source.grid and rule is None:
            return source
        if source.grid and rule and self.target.native:
            op = replace(op, version=integer_version(op, rule))
        self.operators.append(op)
        return made

    def with_weights(self, op: Operator, made: Operator) -> Operator:
        layer, fit = LAYERS[op.code], self.plan.fits[op]
        source = made.input(layer.source)
        assert source and source.grid
        bits = 32 if source.dtype.bits == 8 else self.target.wide_accumulator_bits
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
            if self.target.native and source.dtype is DType.int16 and op.options:
                made = made.with_options(quantizedBiasType=DType.int64)
        return made.with_inputs(inputs)
