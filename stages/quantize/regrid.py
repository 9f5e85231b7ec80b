"""Moves tensors of an integer model to other grids, and with them all that depends on those.

x* -> CONV(weights, bias)    the bias is rounded again, on the new product of the scales
x* -> RESHAPE -> y           y takes the new grid, as the kernel only moves bytes
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pipeline.errors import UserError
from pipeline.graph import DType, Graph, Grid, Model, Operator, Tensor
from pipeline.graph.operator import CONVERSIONS
from pipeline.plan.arithmetic import round_bias, round_onto
from pipeline.plan.weights import Fit, stored, without_overflow
from pipeline.targets import Rule, Target
from pipeline.targets.rule import LAYERS
from pipeline.targets.verify import verify

_ADVICE = "Choose another tensor or other values."


def regrid(
    model: Model, chosen: Mapping[Tensor, Tensor], target: Target
) -> tuple[Model, list[str]]:
    """`chosen` holds each tensor with its new grid. Also gives the names of those that followed."""
    grids = _Ties(model, target).spread({old: _grid(new) for old, new in chosen.items()})
    changes = {}
    for tensor, grid in grids.items():
        made = chosen.get(tensor) or replace(tensor, grid=grid, recorded=None)
        moves = tensor.is_constant and grid != tensor.grid
        changes[tensor] = replace(made, data=round_onto(tensor.values, grid)) if moves else made
    followers = [tensor for tensor in grids if tensor not in chosen]
    edited = {}
    for op in model.operators:
        if (made_op := op.rewired(changes)) is not op:
            if op.code in LAYERS:
                made_op = _with_bias(op, made_op, target)
                followers += [t for t in made_op.sources if t.is_constant and t not in op.inputs]
            _check(op, made_op, target)
            edited[op] = [made_op]
    named = {tensor.name for tensor in chosen}
    names = [repr(name) for name in dict.fromkeys(t.name for t in followers) if name not in named]
    return model.replacing(edited).rewired(changes), names


def _grid(tensor: Tensor) -> Grid:
    assert tensor.grid is not None
    return tensor.grid


class _Ties:
    def __init__(self, model: Model, target: Target) -> None:
        self.rules: dict[Operator, Rule] = {}
        self.around: dict[Tensor, list[Operator]] = {}
        self.governed: set[Tensor] = set()
        """Outputs whose operator restricts their grid."""
        for op in model.operators:
            if rule := target.rule(op):
                self.governed.update(op.outputs if rule.fixed or rule.whole else ())
                self.rules[op] = rule
                for tensor in (*op.sources, *op.outputs) if rule.tie or rule.strict else ():
                    self.around.setdefault(tensor, []).append(op)

    def neighbours(self, tensor: Tensor, *, strict: bool) -> Iterator[tuple[Operator, Tensor]]:
        for op in self.around.get(tensor, ()):
            if self.rules[op].strict == strict:
                yield from ((op, t) for t in (*op.sources, *op.outputs) if t.dtype is tensor.dtype)

    def bound(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that must have this one's grid, itself first."""
        found, seen = [tensor], {tensor}
        for member in found:
            fresh = dict.fromkeys(t for _, t in self.neighbours(member, strict=True) if t.grid)
            found += [t for t in fresh if t not in seen]
            seen.update(fresh)
        return found

    def spread(self, chosen: Mapping[Tensor, Grid]) -> dict[Tensor, Grid]:
        """Strict ties always follow. Others do if they shared the old grid and are free to."""
        grids: dict[Tensor, Grid] = {}
        for tensor, grid in chosen.items():
            for member in self.bound(tensor) if tensor not in grids else ():
                if chosen.get(member, grid) != grid:
                    raise UserError(
                        f"{tensor.name!r} and {member.name!r} must have one scale and zero point, "
                        "as the operators between them do not rescale. Name only one of them."
                    )
                grids[member] = grid
        pending = [tensor for tensor, grid in grids.items() if grid != tensor.grid]
        for tensor in pending:
            for _, other in self.neighbours(tensor, strict=False):
                if other not in grids and other.grid == tensor.grid:
                    members = self.bound(other)
                    if self.governed.isdisjoint(members):
                        grids |= dict.fromkeys(members, grids[tensor])
                        pending += members
        return grids


def _with_bias(before: Operator, op: Operator, target: Target) -> Operator:
    """A layer whose bias, and if they could overflow its weights, suit its new scales."""
    layer = LAYERS[op.code]
    source, weights = op.sources[layer.source], op.sources[layer.weights]
    old_weights, bias = before.sources[layer.weights], before.input(layer.bias)
    if bias and bias.is_quantized and op.input(layer.bias) is not bias:
        raise UserError(
            f"The scale of the bias {bias.name!r} is that of {source.name!r} times that of "
            f"{weights.name!r}. Set one of those instead."
        )
    if target.native and weights.grid and weights.dtype is not DType.uint8:
        if weights.grid.zero_point.any():
            raise UserError(f"LiteRT needs the zero point 0 for the weights {weights.name!r}.")
        if source.is_float and len(weights.grid.scale) < len(_grid(old_weights).scale):
            raise UserError(f"LiteRT needs a scale for each channel of {weights.name!r}.")
    same = source.grid == before.sources[layer.source].grid and weights.grid == old_weights.grid
    if same or not (source.is_quantized and weights.is_quantized and weights.is_constant):
        return op
    bits = 32 if source.dtype.bits == 8 else target.wide_accumulator_bits
    real = bias.values if bias else None
    safe = without_overflow(Fit(weights, real), layer.axis, _grid(source), bits)
    if safe is not weights and weights is not old_weights:
        raise UserError(
            f"With {weights.name!r} as {weights.grid}, the sums of {op} overflow. "
            "Give a larger scale."
        )
    inputs = {layer.weights: safe}
    if bias and real is not None:
        inputs[layer.bias] = stored(bias, *round_bias(real, _grid(source), _grid(safe)))
    return op.with_inputs(inputs)


def _check(before: Operator, op: Operator, target: Target) -> None:
    """Hold a changed operator to the target's rules. The rest of the model is not our doing."""
    rule = target.rule(op)
    if rule and rule.fixed and op.outputs[0].grid == before.outputs[0].grid:
        target = replace(target, rules={**target.rules, op.code: replace(rule, fixed={})})
    verify(Model((Graph((), (), (op,)),)), target, _ADVICE)
    if op.code in CONVERSIONS or not (rule and rule.finest and op.outputs[0].is_quantized):
        return
    scales = [float(t.grid.scale.max()) for t in op.sources if t.grid and t.dtype.bits <= 16]
    least, grid = rule.finest(scales, op.outputs[0].dtype.bits), _grid(op.outputs[0])
    if grid.scale[0] < 0.999 * least:
        raise UserError(
            f"On target={target.name}, {op} cannot reach the output scale {grid.scale[0]:g} from "
            f"its inputs' scales; the least is {least:g}. {_ADVICE}"
        )
