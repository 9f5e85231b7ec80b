"""Moves tensors of an integer model to other grids, and with them all that depends on those.

x* -> CONV(weights, bias)    the bias is rounded again, on the new product of the scales
x* -> RESHAPE -> y           y takes the new grid, as the kernel only moves bytes
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pipeline.errors import UserError
from pipeline.graph import Grid, Model, Operator, Tensor
from pipeline.graph.arithmetic import round_bias, round_onto
from pipeline.graph.tensor import stored
from pipeline.plan.weights import RoundedWeights, without_overflow
from pipeline.targets import Kernel, Target
from pipeline.targets.verify import verify

_ADVICE = "Choose another tensor or other values."


def regrid(
    model: Model, chosen: Mapping[Tensor, Tensor], target: Target
) -> tuple[Model, list[str]]:
    """Swap in the `chosen` tensors. Also return the names of others whose grids followed."""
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
            if op.layout:
                made_op = _with_bias(op, made_op, target)
                followers += [t for t in made_op.operands if t.is_constant and t not in op.inputs]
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
        self.kernels: dict[Operator, Kernel] = {}
        self.around: dict[Tensor, list[Operator]] = {}
        self.governed: set[Tensor] = set()
        """Outputs whose operator restricts their grid."""
        for op in model.operators:
            if kernel := target.kernel(op, target.mode_of(op)):
                self.governed.update(op.outputs if kernel.fixed or kernel.whole else ())
                self.kernels[op] = kernel
                for tensor in (*op.operands, *op.outputs) if kernel.tie or kernel.strict else ():
                    self.around.setdefault(tensor, []).append(op)

    def neighbours(self, tensor: Tensor, *, strict: bool) -> Iterator[tuple[Operator, Tensor]]:
        for op in self.around.get(tensor, ()):
            if self.kernels[op].strict == strict:
                yield from ((op, t) for t in (*op.operands, *op.outputs) if t.dtype is tensor.dtype)

    def bound(self, tensor: Tensor) -> list[Tensor]:
        """The tensors that must have this one's grid, itself first."""
        members, seen = [tensor], {tensor}
        for member in members:
            fresh = dict.fromkeys(t for _, t in self.neighbours(member, strict=True) if t.grid)
            members += [t for t in fresh if t not in seen]
            seen.update(fresh)
        return members

    def spread(self, chosen: Mapping[Tensor, Grid]) -> dict[Tensor, Grid]:
        """Extend new grids over strict ties, and over loose ones that shared the old grid."""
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
    """Round the bias again for new scales, and coarsen weights whose sums could overflow."""
    data, weights, bias = op.data_input, op.weights, before.bias
    if bias and bias.is_quantized and op.bias is not bias:
        raise UserError(
            f"The scale of the bias {bias.name!r} is that of {data.name!r} times that of "
            f"{weights.name!r}. Set one of those instead."
        )
    same = data.grid == before.data_input.grid and weights.grid == before.weights.grid
    if same or not (data.is_quantized and weights.is_quantized and weights.is_constant):
        return op
    real, bits = bias.values if bias else None, target.accumulator_bits[data.dtype.bits]
    safe = without_overflow(RoundedWeights(weights, real), op.channel_axis, _grid(data), bits)
    if safe is not weights and weights is not before.weights:
        raise UserError(
            f"With {weights.name!r} as {weights.grid}, the sums of {op} overflow. "
            "Give a larger scale."
        )
    return op.with_weights(
        safe, bias and stored(bias, *round_bias(bias.values, _grid(data), _grid(safe)))
    )


def _check(before: Operator, op: Operator, target: Target) -> None:
    """Hold a changed operator to its kernel's constraints, or raise a `UserError`."""
    kernel = target.kernel(op, mode := target.mode_of(op))
    if kernel and kernel.fixed and op.outputs[0].grid == before.outputs[0].grid:
        target = target.with_kernels({op.code: {mode: replace(kernel, fixed={})}})
    verify([op], target, _ADVICE)
    if not (kernel and kernel.finest and op.outputs[0].is_quantized):
        return
    scales = [float(t.grid.scale.max()) for t in op.operands if t.grid and t.dtype.bits <= 16]
    least, grid = kernel.finest(scales, op.outputs[0].dtype.bits), _grid(op.outputs[0])
    if grid.scale[0] < 0.999 * least:
        raise UserError(
            f"On target={target.name}, {op} cannot reach the output scale {grid.scale[0]:g} from "
            f"its inputs' scales; the least is {least:g}. {_ADVICE}"
        )
