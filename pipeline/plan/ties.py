"""Ties the grids of a filled plan, as its target's kernels ask."""

from pipeline.config import Propagation
from pipeline.graph import Grid, Operator
from pipeline.graph.arithmetic import symmetric
from pipeline.graph.operator import Activation
from pipeline.graph.tensor import FLT_MAX
from pipeline.plan.plan import Plan, Value
from pipeline.targets import Tie


def tie(plan: Plan, propagation: Propagation) -> None:
    """Tie the grids in place. Operators are in running order, so one walk each way is enough."""
    if propagation is Propagation.full:
        for op in reversed(plan.kernels):
            if Tie.BACKWARD in plan.kernels[op].tie:
                _backward(plan, op)
            for value in _asymmetric(plan, op).values():
                if value.readers == 1 and not value.grid_is_fixed:
                    value.take(_symmetric_grid(value))
    for op, kernel in plan.kernels.items():
        if propagation is Propagation.full:
            if Tie.FORWARD in kernel.tie:
                _forward(plan, op)
            elif kernel.strict:
                _convert_inputs(plan, op)
        elif propagation is Propagation.forward and _first_pass_ties(plan, op):
            _forward(plan, op)
        if kernel.finest:
            if op.code in ("ADD", "SUB") and len(plan.data(op)) == 2:
                _cut_summands(plan, op)
            _coarsen(plan, op)
        if kernel.finest_input:
            _coarsen_inputs(plan, op)
        for index, value in _asymmetric(plan, op).items():
            _move(plan, op, index, _symmetric_grid(value))
        if kernel.least_ratio:
            _coarsen_constants(plan, op)


def _first_pass_ties(plan: Plan, op: Operator) -> bool:
    """Whether ONE's first PropagateQuantParamPass ties this operator's grids."""
    alone = all(value.readers <= 1 for value in plan.data(op).values())
    return op.code == "TRANSPOSE" or (op.code == "RESHAPE" and alone)


def _pads_with_lowest(op: Operator) -> bool:
    value = op.input(2) if op.code == "PADV2" else None
    return value is not None and value.data is not None and bool(value.data.max() == -FLT_MAX)


def _impose(value: Value, giver: Value) -> None:
    value.span = giver.span
    value.take(giver.grid)


def _backward(plan: Plan, op: Operator) -> None:
    outputs, inputs = plan.outputs(op), plan.data(op)
    kernel = plan.kernels[op]
    if not outputs or (op.activation is not Activation.NONE and not kernel.strict):
        return
    if _pads_with_lowest(op) and plan.scheme.one_compatible:
        _impose(outputs[0], inputs[0])
        _impose(inputs[2], inputs[0])
        return
    for value in inputs.values():
        if value.tensor.is_constant:
            if Tie.FORWARD not in kernel.tie:
                _impose(value, outputs[0])
        elif value.readers == 1 and not (Tie.FORWARD in kernel.tie and value.has_siblings):
            _impose(value, outputs[0])


def _forward(plan: Plan, op: Operator) -> None:
    for value in list(plan.data(op).values())[:1]:
        for output in plan.outputs(op):
            output.take(value.grid)


def _convert_inputs(plan: Plan, op: Operator) -> None:
    """Rescale the inputs that could not take the output's grid."""
    for output in plan.outputs(op)[:1]:
        for index, value in plan.data(op).items():
            if value.tensor.is_constant:
                _impose(value, output)
            elif value.grid != output.grid:
                plan.uses[op][index] = Value(value.tensor, output.grid, output.span, value.origin)


def _cut_summands(plan: Plan, op: Operator) -> None:
    """Rescale an input that is far wider than the sum can show, so that the sum stays fine.

    Such is a mask that keeps its full range for another reader.
    """
    inputs, outputs = plan.data(op), plan.outputs(op)
    peaks = [max(map(abs, value.grid.span)) for value in (*inputs.values(), *outputs) if value.grid]
    for index, value in inputs.items():
        reach = peaks[1 - index] + peaks[2]
        if peaks[index] > 32 * reach and not value.tensor.is_constant:
            span = max(value.span[0], -reach), min(value.span[1], reach)
            grid = plan.grid(span, value.dtype)
            plan.uses[op][index] = Value(value.tensor, grid, span, value.origin)


def _coarsen(plan: Plan, op: Operator) -> None:
    """Widen an output whose scale is finer than the kernel can reach."""
    finest = plan.kernels[op].finest
    grids = [value.grid for value in plan.data(op).values()]
    grids += [plan.weights[op].weights.grid] if op in plan.weights else []
    for output in plan.outputs(op):
        assert finest and output.grid
        least = finest([float(grid.scale.max()) for grid in grids if grid], output.dtype.bits)
        if op.activation in (Activation.RELU6, Activation.RELU_N1_TO_1):
            least = max(least, 6 / plan.scheme.target.most_quantize_steps)  # Its limit, in steps.
        if output.grid.scale[0] < least:
            output.take(Grid.of(output.dtype, least, output.grid.zero_point))


def _coarsen_inputs(plan: Plan, op: Operator) -> None:
    least = plan.kernels[op].finest_input
    for index, value in plan.data(op).items():
        if value.grid and value.grid.scale[0] < least:
            grid = Grid.of(value.dtype, least)
            plan.uses[op][index] = Value(value.tensor, grid, value.span, value.origin)


def _asymmetric(plan: Plan, op: Operator) -> dict[int, Value]:
    """The inputs that must have the zero point 0 and have another, by position."""
    values = ((index, plan.uses[op][index]) for index in plan.kernels[op].symmetric)
    return {index: v for index, v in values if v and v.grid and v.grid.zero_point.any()}


def _symmetric_grid(value: Value) -> Grid:
    assert value.grid is not None
    return symmetric(*value.grid.span, value.dtype, relative=True)[0]


def _move(plan: Plan, op: Operator, index: int, grid: Grid) -> None:
    """Give one input another grid: a constant by rounding it anew, an activation by a QUANTIZE."""
    value = plan.data(op)[index]
    if value.tensor.is_constant:
        value.take(grid)
    else:
        plan.uses[op][index] = Value(value.tensor, grid, value.span, value.origin)


def _coarsen_constants(plan: Plan, op: Operator) -> None:
    """An epsilon, or the like, has a scale far finer than the sum can show."""
    for output in filter(None, (value.grid for value in plan.outputs(op))):
        least = 1.01 * plan.kernels[op].least_ratio * float(output.scale[0])
        for index, value in plan.data(op).items():
            if value.grid and value.tensor.is_constant and value.grid.scale[0] < least:
                _move(plan, op, index, Grid.of(value.dtype, least, value.grid.zero_point))
