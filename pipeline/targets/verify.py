"""Checks an integer model against its target's table, whatever made the model."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from pipeline.errors import UserError
from pipeline.graph import Model, Operator, Tensor
from pipeline.graph.operator import CONVERSIONS
from pipeline.plan.arithmetic import fixed_grid
from pipeline.targets.rule import LAYERS, Rule
from pipeline.targets.target import Target


def verify(model: Model, target: Target, advice: str = "") -> None:
    """Raise an error that names the first few broken rules, and ends with `advice`."""
    faults = list(islice(_faults(model, target), 4))
    if faults:
        listed = "".join(f"\n  {fault}" for fault in faults)
        raise UserError(f"The result breaks the rules of target={target.name}:{listed}\n{advice}")


def _faults(model: Model, target: Target) -> Iterator[str]:
    for tensor in model.tensors:
        if tensor.is_quantized:
            yield from (f"tensor {tensor.name!r} {fault}" for fault in _grid_faults(tensor))
    for op in model.operators:
        flowing = [t for t in (*op.sources, *op.outputs) if t.is_quantized and not t.is_constant]
        if op.code in CONVERSIONS or not flowing:
            continue
        rule = target.rule(op)
        faults = _operator_faults(op, rule, target) if rule else ["has no integer kernel"]
        yield from (f"{op} {fault}" for fault in faults)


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
    if len(grid.scale) > 1:
        if not tensor.is_constant:
            yield "is an activation with several scales"
        elif tensor.shape[grid.axis if len(tensor.shape) > 1 else 0] != len(grid.scale):
            yield f"has {len(grid.scale)} scales for axis {grid.axis} of {list(tensor.shape)}"


def _operator_faults(op: Operator, rule: Rule, target: Target) -> Iterator[str]:
    layer = LAYERS.get(op.code)
    stored = (layer.weights, layer.bias) if layer else rule.affine
    inputs = [t for i, t in enumerate(op.inputs) if t and i not in stored]
    data = [t for t in (*inputs, *op.outputs) if t.is_quantized or t.is_float]
    dtype = data[0].dtype
    if len({t.dtype for t in data}) > 1:
        yield f"mixes the types {', '.join(str(t.dtype) for t in data)}"
        return
    if dtype not in target.weights or not rule.runs(op, dtype.bits):
        yield f"has no {dtype} kernel"
        return
    if rule.strict and len(grids := {t.grid for t in data}) > 1:
        yield f"does not rescale, but its tensors are {' and '.join(sorted(map(str, grids)))}"
    for output in op.outputs:
        if output.grid and rule.fixed and output.grid != (due := fixed_grid(rule.fixed, dtype)):
            yield f"must give {due}, not {output.grid}"
        if output.grid and rule.whole and output.grid.scale[0] % 1:
            yield f"must give a whole scale, not {output.grid}"
    if layer:
        yield from _layer_faults(op, rule, target)


def _layer_faults(op: Operator, rule: Rule, target: Target) -> Iterator[str]:
    layer = LAYERS[op.code]
    source, weights, bias = map(op.input, (layer.source, layer.weights, layer.bias))
    assert source and source.grid and weights
    int4 = weights.dtype.bits == 4 and source.dtype.bits in rule.int4
    if not weights.grid or not (int4 or weights.dtype is target.weights[source.dtype]):
        yield f"has {weights.dtype} weights under {source.dtype}"
        return
    if len(weights.grid.scale) > 1 and weights.grid.axis != layer.axis:
        yield f"has weight scales on axis {weights.grid.axis}, not {layer.axis}"
    if bias is None:
        return
    if not bias.grid or bias.dtype.bits != 4 * source.dtype.bits:
        yield f"has a {bias.dtype} bias under {source.dtype}"
    elif len(bias.grid.scale) != len(weights.grid.scale) or not np.allclose(
        bias.grid.scale, source.grid.scale * weights.grid.scale, rtol=1e-5, atol=0
    ):
        yield "has a bias scale that is not its input's times its weights'"
