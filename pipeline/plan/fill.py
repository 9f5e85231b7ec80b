"""Fills a plan from ranges: a grid for each tensor, and a conversion where widths meet.

uint8 CONV -> int16 ADD -> uint8 RELU    =>    CONV -> QUANTIZE -> ADD -> QUANTIZE -> RELU
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pipeline.analysis.control_flow import conditions
from pipeline.errors import UserError, some
from pipeline.graph import FLOAT, DType, Granularity, Graph, Mode, Operator, Range, Tensor, Trait
from pipeline.graph.arithmetic import exact_channels, round_constant
from pipeline.graph.mode import Compute, weights_only
from pipeline.graph.tensor import FLT_MAX, Array
from pipeline.plan.islands import stranded
from pipeline.plan.plan import Plan, Value
from pipeline.plan.scheme import Scheme
from pipeline.plan.weights import RoundedWeights, require_finite, weights_on_grid
from pipeline.targets import Kernel, Tie

if TYPE_CHECKING:
    from pipeline.plan.recipe import Recipe

# A scale and a zero point for each row take 12 bytes, which shorter rows do not repay.
SHORTEST_SCALED_ROW = 64


def fill(recipe: "Recipe", layers: Mapping[str, Mode], *, final: bool) -> Plan:
    """The plan in which these layers have these modes, and all others the default mode.

    The target may revise the modes of a `final` plan, which is one that becomes a model.
    """
    scheme, deciding = recipe.scheme, conditions(recipe.model)
    dtype = scheme.default.activations if scheme.default.is_integer else scheme.target.narrow
    peaks = recipe.clamped(dtype).peaks if recipe.ranges.observed else {}
    plan = Plan(recipe.model, scheme, recipe.ranges, peaks)
    for op in recipe.model.operators:
        stays = op in deciding or scheme.weights_stay_float
        wanted = FLOAT if stays else layers.get(op.layer, scheme.default)
        plan.modes[op] = recipe.resolve(op, wanted)
    revised = _revised(recipe, plan, layers) if final else {}
    plan.modes |= revised
    if scheme.target.for_speed or FLOAT in revised.values():
        plan.modes |= dict.fromkeys(stranded(plan, recipe.pins), FLOAT)
    if scheme.weights_stay_float:
        on_grid = weights_on_grid(recipe.model, scheme.mode).items()
        plan.weights = {op: RoundedWeights(weights, None) for op, weights in on_grid}
    if not scheme.allow_float and (left := _holding_floats(plan)):
        key = "quantize.allow_float" if scheme.target.runs_float else "target.allow_cpu"
        raise UserError(
            f"{key}=false, but these operators would stay float32 on "
            f"target={scheme.target.name}: {some(left)}. Replace them in the model, or allow it."
        )
    filler = _Filler(recipe, plan)
    for graph in recipe.model.graphs:
        filler.graph(graph)
    return plan


def _revised(recipe: "Recipe", plan: Plan, layers: Mapping[str, Mode]) -> Mapping[Operator, Mode]:
    scheme = recipe.scheme
    cheap = {**recipe.widened, **recipe.joined} if scheme.float_as_last_resort else {}
    spare = {layer for layer, mode in cheap.items() if layers.get(layer) == mode}
    floats = scheme.allow_float and not scheme.edited
    return scheme.target.revised(
        plan.model, plan.modes, pinned=layers, spare=spare, allow_float=floats
    )


def touches_float(op: Operator) -> bool:
    return any(tensor.is_float for tensor in (*op.operands, *op.outputs))


def _holding_floats(plan: Plan) -> list[Operator]:
    left = (op for op, mode in plan.modes.items() if not mode.is_integer)
    return [op for op in left if touches_float(op) and not op.has(Trait.READS_SHAPE)]


def floating(plan: Plan) -> list[Operator]:
    """List the operators that compute in float32, less control flow and what only carries."""
    deciding = conditions(plan.model)
    computing = (op for op in _holding_floats(plan) if plan.modes[op].compute is Compute.float)
    return [op for op in computing if not op.has(Trait.CARRIES) and op not in deciding]


def working_type(scheme: Scheme, op: Operator, mode: Mode) -> DType:
    """The type of an operator's tensors in a mode that it can run in.

    A 16-bit lookup keeps its 8-bit table. It gives floats if each row can have a scale.
    """
    kernel = scheme.target.kernel(op, mode) if mode.activations.bits == 16 else None
    if not (kernel and kernel.narrow_table and op.has_weights):
        return mode.activations
    by_row = kernel.by_row and mode.granularity is Granularity.channel and scheme.allow_float
    long_rows = op.weights.size >= SHORTEST_SCALED_ROW * op.weights.shape[0]
    gives_floats = by_row and long_rows and scheme.target.kernel(op, weights_only(DType.int8))
    return DType.float32 if gives_floats else scheme.target.narrow


class _Filler:
    def __init__(self, recipe: "Recipe", plan: Plan) -> None:
        self.recipe, self.plan, self.scheme = recipe, plan, recipe.scheme
        self.default = self.scheme.default.activations
        main = recipe.model.main
        self.input_types = dict(zip(main.inputs, self.scheme.input_types, strict=True))
        self.output_types = iter(self.scheme.output_types)
        self.shared: dict[tuple[Tensor, DType], Value] = {}

    def graph(self, graph: Graph) -> None:
        for tensor in graph.inputs:
            dtype = self.input_types.get(tensor, tensor.dtype)
            self.plan.made[tensor] = self.activation(tensor, dtype)
        for op in graph.operators:
            self.operator(op)
        entry = any(graph is self.plan.model.graphs[i] for i in self.plan.model.entries)
        self.plan.results[graph] = [
            self.result(tensor, next(self.output_types) if entry else tensor.dtype)
            for tensor in graph.outputs
        ]

    def span(self, tensor: Tensor, dtype: DType) -> Range:
        spans = self.recipe.clamped(dtype).spans
        if tensor not in spans:
            raise UserError(f"Tensor {tensor.name!r} has no range. Calibrate with data.path.")
        return spans[tensor]

    def activation(self, tensor: Tensor, dtype: DType, grid_kernel: Kernel | None = None) -> Value:
        if not tensor.is_float or dtype is DType.float32:
            return Value(tensor, grid_kernel=grid_kernel)
        span = self.span(tensor, dtype)
        return Value(
            tensor, self.plan.grid(span, dtype, grid_kernel), span, grid_kernel=grid_kernel
        )

    def operator(self, op: Operator) -> None:
        plan, mode = self.plan, self.plan.modes[op]
        kernel = self.scheme.target.kernel(op, mode) if mode.is_integer else None
        if kernel:
            plan.kernels[op] = kernel
        if op.layout and mode != FLOAT:
            plan.weights[op] = self.recipe.rounded(op, mode)
        elif not kernel and mode != FLOAT:
            plan.matrices[op] = self.recipe.matrices(op, mode.encoding)
        replaced = (op.layout.weights, op.layout.bias) if kernel and op.layout else ()
        dtype = working_type(self.scheme, op, mode)
        uses: list[Value | None] = []
        reads_any_form = op.has(Trait.READS_SHAPE) and not self.scheme.one_compatible
        for index, tensor in enumerate(op.inputs):
            if tensor is None or index in replaced:
                uses.append(None)
            elif tensor.is_constant:
                uses.append(self.constant(op, index, tensor, dtype))
            elif reads_any_form and tensor not in self.input_types:
                uses.append(plan.made.setdefault(tensor, Value(tensor)))
            elif (first := op.inputs.index(tensor)) < index:
                uses.append(uses[first])
            else:
                uses.append(self.use(tensor, dtype))
        plan.uses[op] = uses
        own = kernel if kernel and (kernel.fixed or kernel.whole) else None
        # In ONE, a fixed or whole scale passes through tied operators, TF-style pools aside.
        passes = kernel and Tie.FORWARD in kernel.tie and op.code != "MAX_POOL_2D"
        inherited = next((v.grid_kernel for v in plan.data(op).values()), None) if passes else None
        for tensor in op.outputs:
            value = plan.made[tensor] = self.activation(tensor, dtype, own)
            value.grid_kernel, value.grid_is_fixed = own or inherited, own is not None
            value.has_siblings = len(op.outputs) > 1
            if self.scheme.one_compatible and dtype is not self.default:
                value.readers += 1  # ONE counts its conversion back to the default, even if unused.

    def use(self, tensor: Tensor, dtype: DType) -> Value:
        """Return an activation in the type that a reader wants, and count that reader."""
        value = made = self.plan.made.setdefault(tensor, Value(tensor))
        alone = self.scheme.one_compatible and dtype not in (self.default, DType.float32)
        if tensor.is_float and (dtype is not made.dtype or (alone and made.grid_kernel)):
            if alone:
                # ONE gives each such reader a conversion of its own, and the input one before it.
                value = self.conversion(made, dtype)
                if tensor in self.input_types and made.dtype is not self.default:
                    made.readers -= 1
                    self.use(tensor, self.default)
            else:
                if (tensor, dtype) not in self.shared:
                    self.shared[tensor, dtype] = self.conversion(made, dtype)
                value = self.shared[tensor, dtype]
        value.readers += 1
        return value

    def conversion(self, before: Value, dtype: DType) -> Value:
        before.readers += 1
        value = self.activation(before.tensor, dtype, before.grid_kernel)
        value.converted_from, value.grid_is_fixed = before, dtype is not before.dtype
        return value

    def result(self, tensor: Tensor, dtype: DType) -> Value:
        if not tensor.is_float:
            return self.plan.made.get(tensor) or Value(tensor)
        if tensor.data is not None:
            return self.rounded(tensor, tensor.data, dtype)
        made = self.plan.made[tensor]
        narrow = self.scheme.target.narrow
        if made.grid and dtype is DType.float32 and self.scheme.one_compatible:
            through = self.use(tensor, self.default)
        elif made.dtype is DType.int16 and dtype is DType.uint8 and narrow is not dtype:
            through = self.use(tensor, narrow)  # LiteRT has no kernel from int16 to uint8.
        else:
            return self.use(tensor, dtype)
        return self.conversion(through, dtype)

    def constant(self, op: Operator, index: int, tensor: Tensor, dtype: DType) -> Value:
        if op not in self.plan.kernels or not tensor.is_float or not tensor.size:
            return Value(tensor)
        key = op, index, self.plan.modes[op]
        if key not in self.recipe.constants:
            self.recipe.constants[key] = self.new_constant(op, index, tensor, dtype)
        return replace(self.recipe.constants[key])

    def new_constant(self, op: Operator, index: int, tensor: Tensor, dtype: DType) -> Value:
        mode, kernel, real = self.plan.modes[op], self.plan.kernels[op], tensor.values
        by_channel = index in kernel.affine and mode.granularity is Granularity.channel
        if by_channel and real.size == (real.shape[-1:] or (1,))[0]:
            require_finite(tensor, real)
            integers, grid = exact_channels(real, mode.activations)
            return Value(tensor, grid, real=real, integers=integers)
        bounds = self.recipe.clamped(mode.activations).bounds.get((op, index))
        if bounds and (not self.scheme.one_compatible or not np.abs(real).max() < FLT_MAX):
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
            real, dtype, None, centred=dtype.bits > 8, relative=not self.scheme.one_compatible
        )
        return Value(tensor, grid, (float(low[0]), float(high[0])), real=real, integers=integers)
