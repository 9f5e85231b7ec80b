"""Checks quantized operators against their target's kernel table, whatever made them."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from pipeline.errors import UserError
from pipeline.graph import FLOAT, Granularity, Mode, Operator, Tensor, Trait
from pipeline.graph.arithmetic import fixed_grid

if TYPE_CHECKING:
    from pipeline.targets.target import Target


def verify(operators: Iterable[Operator], target: "Target", advice: str = "") -> None:
    """Raise a `UserError` that names the first few faults, and ends with `advice`."""
    if first := list(islice((fault for op in operators for fault in faults(op, target)), 4)):
        listed = "".join(f"\n  {fault}" for fault in first)
        raise UserError(f"The result breaks the rules of target={target.name}:{listed}\n{advice}")


def faults(op: Operator, target: "Target") -> Iterator[str]:
    """One line for each constraint that an operator or one of its tensors breaks."""
    for tensor in (*op.operands, *op.outputs):
        if tensor.block and not (op.has_weights and tensor is op.weights):
            yield f"{op} cannot read {tensor.name!r}, which is in blocks"
        if tensor.is_quantized:
            yield from (f"tensor {tensor.name!r} {fault}" for fault in _grid_faults(tensor))
    if not op.has(Trait.CONVERTS) and (mode := target.mode_of(op)) != FLOAT:
        broken = *_kernel_faults(op, mode, target), *target.faults(op)
        yield from (f"{op} {fault}" for fault in broken)


def _grid_faults(tensor: Tensor) -> Iterator[str]:
    grid = tensor.grid
    assert grid is not None
    low, high = tensor.dtype.limits
    if not np.all(np.isfinite(grid.scale) & (grid.scale > 0)):
        yield "has a scale that is not a positive number"
    if grid.zero_point.min() < low or grid.zero_point.max() > high:
        yield f"has a zero point outside {tensor.dtype}"
    if tensor.dtype.bits > 8 and grid.zero_point.any():
        yield f"is {tensor.dtype}, whose zero point must be 0"
    if grid.block:
        if tensor.shape[-1] % grid.block or len(grid.scale) * grid.block != tensor.size:
            yield f"has {len(grid.scale)} scales for blocks of {grid.block} in {list(tensor.shape)}"
    elif len(grid.scale) > 1:
        if not tensor.is_constant:
            yield "is an activation with several scales"
        elif tensor.shape[grid.axis if len(tensor.shape) > 1 else 0] != len(grid.scale):
            yield f"has {len(grid.scale)} scales for axis {grid.axis} of {list(tensor.shape)}"


def _kernel_faults(op: Operator, mode: Mode, target: "Target") -> Iterator[str]:
    kernel, dtype = target.kernel(op, mode), mode.activations
    if kernel is None or kernel.dequantizes:
        yield f"has no {dtype} kernel" + f" for {mode.weights} weights" * op.has_weights
        return
    if op.layout:
        yield from _weight_faults(op, target)
    if not mode.is_integer:
        return
    stored = (op.layout.weights, op.layout.bias) if op.layout else kernel.affine
    inputs = [t for i, t in enumerate(op.inputs) if t and i not in stored]
    data = [t for t in (*inputs, *op.outputs) if t.is_quantized or t.is_float]
    if len({t.dtype for t in data}) > 1:
        yield f"mixes the types {', '.join(str(t.dtype) for t in data)}"
    elif kernel.strict and len(grids := {t.grid for t in data}) > 1:
        yield f"does not rescale, but its tensors are {' and '.join(sorted(map(str, grids)))}"
    for grid in filter(None, (output.grid for output in op.outputs)):
        if kernel.fixed and grid != (due := fixed_grid(kernel.fixed, dtype)):
            yield f"must give {due}, not {grid}"
        if kernel.whole and grid.scale[0] % 1:
            yield f"must give a whole scale, not {grid}"


def _weight_faults(op: Operator, target: "Target") -> Iterator[str]:
    data, grid, bias = op.data_input, op.weights.grid, op.bias
    if grid is None:
        yield "has weights without a scale"
        return
    if len(grid.scale) > 1 and grid.axis != op.channel_axis:
        yield f"has weight scales on axis {grid.axis}, not {op.channel_axis}"
    if not (data.is_quantized and data.grid):
        return
    if len(grid.scale) > 1 and Granularity.channel not in target.granularities[data.dtype]:
        yield f"cannot run {data.dtype} with a scale for each channel"
    if bias is None:
        return
    if not bias.grid or bias.dtype.bits != 4 * data.dtype.bits:
        yield f"has a {bias.dtype} bias under {data.dtype}"
    elif len(bias.grid.scale) != len(grid.scale) or not np.allclose(
        bias.grid.scale, data.grid.scale * grid.scale, rtol=1e-5, atol=0
    ):
        yield "has a bias scale that is not its input's times its weights'"
