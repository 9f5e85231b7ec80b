"""Fills a plan from ranges: a grid for each tensor, and a conversion where widths meet.

uint8 CONV -> int16 ADD -> uint8 RELU    =>    CONV -> QUANTIZE -> ADD -> QUANTIZE -> RELU
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pipeline.errors import UserError, some
from pipeline.graph import Array, DType, Graph, Operator, Range, Tensor
from pipeline.plan.arithmetic import exact_channels, round_constant
from pipeline.plan.control import CARRIERS, MEASURERS, conditions
from pipeline.plan.plan import Plan, Value
from pipeline.plan.weights import FLT_MAX, require_finite
from pipeline.targets import FLOAT, Granularity, Precision, Rule, Tie
from pipeline.targets.rule import LAYERS

if TYPE_CHECKING:
    from pipeline.plan.recipe import Recipe

# A scale and a zero point for each row take 12 bytes, which shorter rows do not repay.
SHORTEST_SCALED_ROW = 64


def fill(recipe: "Recipe", layers: Mapping[str, Precision]) -> Plan:
    peaks = recipe.limits(recipe.scheme.default.dtype).peaks
    plan = Plan(recipe.model, recipe.scheme, recipe.ranges, peaks)
    deciding = conditions(recipe.model)
    for op in recipe.model.operators:
        wanted = FLOAT if op in deciding else layers.get(op.layer, recipe.scheme.default)
        plan.precisions[op] = recipe.nearest(op, wanted)
    if not recipe.scheme.allow_float and (left := _holding_floats(plan)):
        raise UserError(
            f"quantize.allow_float=false, but these operators would stay float32 on "
            f"target={recipe.scheme.target.name}: {some(left)}. "
            "Replace them in the model, or allow it."
        )
    filler = _Filler(recipe, plan)
    for graph in recipe.model.graphs:
        filler.graph(graph)
    return plan


def touches_float(op: Operator) -> bool:
    return any(tensor.is_float for tensor in (*op.sources, *op.outputs))


def _holding_floats(plan: Plan) -> list[Operator]:
    left = (op for op, found in plan.precisions.items() if found is FLOAT)
    return [op for op in left if touches_float(op) and op.code not in MEASURERS]


def floating(plan: Plan) -> list[Operator]:
    """The operators that compute in float32, less those that only steer or hand values on."""
    deciding = conditions(plan.model)
    return [op for op in _holding_floats(plan) if op.code not in CARRIERS and op not in deciding]


def pads_with_lowest(op: Operator) -> bool:
    value = op.input(2) if op.code == "PADV2" else None
    return value is not None and value.data is not None and bool(value.data.max() == -FLT_MAX)


class _Filler:
    def __init__(self, recipe: "Recipe", plan: Plan) -> None:
        self.recipe, self.plan, self.scheme = recipe, plan, recipe.scheme
        self.default = self.scheme.default.dtype
        main = recipe.model.main
        self.borders = dict(zip(main.inputs, self.scheme.input_types, strict=True))
        self.output_types = iter(self.scheme.output_types)
        self.shared: dict[tuple[Tensor, DType], Value] = {}

    def graph(self, graph: Graph) -> None:
        for tensor in graph.inputs:
            self.plan.made[tensor] = self.activation(tensor, self.borders.get(tensor, tensor.dtype))
        for op in graph.operators:
            self.operator(op)
        entry = any(graph is self.plan.model.graphs[i] for i in self.plan.model.entries)
        self.plan.results[graph] = [
            self.result(tensor, next(self.output_types) if entry else tensor.dtype)
            for tensor in graph.outputs
        ]

    def span(self, tensor: Tensor, dtype: DType) -> Range:
        spans = self.recipe.limits(dtype).spans
        if tensor not in spans:
            raise UserError(f"Tensor {tensor.name!r} has no range. Calibrate with data.path.")
        return spans[tensor]

    def activation(self, tensor: Tensor, dtype: DType, kind: Rule | None = None) -> Value:
        if not tensor.is_float or dtype is DType.float32:
            return Value(tensor, kind=kind)
        span = self.span(tensor, dtype)
        return Value(tensor, self.plan.grid(span, dtype, kind), span, kind=kind)

    def operator(self, op: Operator) -> None:
        plan, precision = self.plan, self.plan.precisions[op]
        rule = None if precision is FLOAT else self.scheme.target.rule(op)
        layer = LAYERS.get(op.code) if rule else None
        if rule:
            plan.rules[op] = rule
        if layer:
            plan.fits[op] = self.recipe.fit(op, precision)
        dtype = self.working_type(op, rule)
        uses: list[Value | None] = []
        for index, tensor in enumerate(op.inputs):
            if tensor is None or (layer and index in (layer.weights, layer.bias)):
                uses.append(None)
            elif tensor.is_constant:
                uses.append(self.constant(op, index, rule, dtype))
            elif op.code in MEASURERS and self.scheme.guarded and tensor not in self.borders:
                uses.append(plan.made.setdefault(tensor, Value(tensor)))
            elif (first := op.inputs.index(tensor)) < index:
                uses.append(uses[first])
            else:
                uses.append(self.use(tensor, dtype))
        plan.uses[op] = uses
        own = rule if rule and (rule.fixed or rule.whole) else None
        # ONE's kinds pass through the operators that it ties, TF-style pools aside.
        passes = rule and Tie.FORWARD in rule.tie and op.code != "MAX_POOL_2D"
        inherited = next((v.kind for v in plan.data(op).values()), None) if passes else None
        for tensor in op.outputs:
            value = plan.made[tensor] = self.activation(tensor, dtype, own)
            value.kind, value.pinned = own or inherited, own is not None
            value.has_siblings = len(op.outputs) > 1
            if not self.scheme.guarded and dtype is not self.default:
                value.readers += 1  # ONE counts its conversion back to the default, even if unused.

    def working_type(self, op: Operator, rule: Rule | None) -> DType:
        """A wide lookup keeps its 8-bit table. It gives floats if each row can have a scale."""
        precision, table = self.plan.precisions[op], op.input(rule.table) if rule else None
        if not (rule and table and table.is_constant and precision.dtype.bits == 16):
            return precision.dtype
        by_row = rule.by_row and precision.granularity is Granularity.channel
        if (
            by_row
            and self.scheme.allow_float
            and table.size >= SHORTEST_SCALED_ROW * table.shape[0]
        ):
            return DType.float32
        return self.scheme.target.narrow

    def use(self, tensor: Tensor, dtype: DType) -> Value:
        """The form of an activation that one more reader gets."""
        value = made = self.plan.made.setdefault(tensor, Value(tensor))
        alone = not self.scheme.guarded and dtype not in (self.default, DType.float32)
        if tensor.is_float and (dtype is not made.dtype or (alone and made.kind)):
            if alone:
                # ONE gives each such reader a conversion of its own, and the input one before it.
                value = self.conversion(made, dtype)
                if tensor in self.borders and made.dtype is not self.default:
                    made.readers -= 1
                    self.use(tensor, self.default)
            else:
                if (tensor, dtype) not in self.shared:
                    self.shared[tensor, dtype] = self.conversion(made, dtype)
                value = self.shared[tensor, dtype]
        value.readers += 1
        return value

    def conversion(self, source: Value, dtype: DType) -> Value:
        source.readers += 1
        value = self.activation(source.tensor, dtype, source.kind)
        value.source, value.pinned = source, dtype is not source.dtype
        return value

    def result(self, tensor: Tensor, dtype: DType) -> Value:
        if not tensor.is_float:
            return self.plan.made.get(tensor) or Value(tensor)
        if tensor.data is not None:
            return self.rounded(tensor, tensor.data, dtype)
        made = self.plan.made[tensor]
        narrow = self.scheme.target.narrow
        if made.grid and dtype is DType.float32 and not self.scheme.guarded:
            through = self.use(tensor, self.default)
        elif made.dtype is DType.int16 and dtype is DType.uint8 and narrow is not dtype:
            through = self.use(tensor, narrow)  # LiteRT has no kernel from int16 to uint8.
        else:
            return self.use(tensor, dtype)
        return self.conversion(through, dtype)

    def constant(self, op: Operator, index: int, rule: Rule | None, dtype: DType) -> Value:
        tensor, precision = op.inputs[index], self.plan.precisions[op]
        assert tensor is not None and tensor.data is not None
        if rule is None or not tensor.is_float or not tensor.size:
            return Value(tensor)
        key = op, index, precision
        if key not in self.recipe.constants:
            self.recipe.constants[key] = self.new_constant(op, index, rule, dtype)
        return replace(self.recipe.constants[key])

    def new_constant(self, op: Operator, index: int, rule: Rule, dtype: DType) -> Value:
        precision, tensor = self.plan.precisions[op], op.inputs[index]
        assert tensor is not None
        real = tensor.values
        by_channel = index in rule.affine and precision.granularity is Granularity.channel
        if by_channel and real.size == (real.shape[-1:] or (1,))[0]:
            require_finite(tensor, real)
            integers, grid = exact_channels(real, precision.dtype)
            return Value(tensor, grid, real=real, integers=integers)
        bounds = self.recipe.limits(precision.dtype).bounds.get((op, index))
        if bounds and (self.scheme.guarded or not np.abs(real).max() < FLT_MAX):
            real = np.asarray(np.clip(real, *bounds), np.float32)
        if dtype is DType.float32:
            require_finite(tensor, real)
            narrow = self.scheme.target.narrow
            integers, grid, *_ = round_constant(real, narrow, 0, centred=True, relative=True)
            return Value(tensor, grid, real=real, integers=integers)
        return self.rounded(tensor, real, dtype)

    def rounded(self, tensor: Tensor, real: Array, dtype: DType) -> Value:
        if dtype is DType.float32:
            return Value(tensor)
        require_finite(tensor, real)
        integers, grid, low, high = round_constant(
            real, dtype, None, centred=dtype.bits > 8, relative=self.scheme.guarded
        )
        return Value(tensor, grid, (float(low[0]), float(high[0])), real=real, integers=integers)
