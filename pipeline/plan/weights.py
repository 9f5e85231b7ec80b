"""The weights and the bias of a layer, in a precision."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pipeline.errors import UserError
from pipeline.graph import Array, DType, Grid, Model, Operator, Tensor, constant
from pipeline.plan.arithmetic import round_constant, round_onto, round_within
from pipeline.targets import FLOAT, Granularity, Precision
from pipeline.targets.rule import LAYERS

FLT_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Fit:
    """A layer's integer weights, and the float bias that goes with them."""

    weights: Tensor
    bias: Array | None

    def inputs(self, op: Operator) -> dict[int, Tensor]:
        """What takes the place of the layer's constants in a simulation, by position."""
        layer = LAYERS[op.code]
        bias = {} if self.bias is None else {layer.bias: constant("", self.bias)}
        return {layer.weights: self.weights, **bias}


def require_finite(tensor: Tensor, values: Array) -> None:
    if not -FLT_MAX < values.min() <= values.max() < FLT_MAX:
        raise UserError(
            f"The constant {tensor.name!r} spans {values.min():g} to {values.max():g}, which no "
            "scale can hold. Mend the model, or keep its layer float32 in quantize.layer_params."
        )


def stored(tensor: Tensor, integers: Array, grid: Grid) -> Tensor:
    """A constant with new values."""
    return replace(tensor, dtype=grid.dtype, data=integers, grid=grid, recorded=None)


def round_weights(
    tensor: Tensor, dtype: DType, granularity: Granularity, axis: int, *, relative: bool = False
) -> Tensor:
    """Nearest rounding on the weights' own range. `recorded` holds the grid's ends."""
    values, centred = tensor.values, dtype is not DType.uint8
    require_finite(tensor, values)
    along = axis if granularity is Granularity.channel else None
    if grid := _earlier_grid(tensor, dtype, along):
        assert tensor.recorded
        ends = tensor.recorded
        integers = round_within(values, grid, *ends, centred=centred)
    else:
        integers, grid, low, high = round_constant(
            values, dtype, along, centred=centred, relative=relative
        )
        ends = low, high
    return replace(stored(tensor, integers, grid), recorded=ends)


def _earlier_grid(tensor: Tensor, dtype: DType, axis: int | None) -> Grid | None:
    """The grid that QuantizeDequantizeWeights left, if it was made for these settings."""
    if not (tensor.is_float and tensor.grid and tensor.recorded):
        return None
    grid, (low, high) = tensor.grid, tensor.recorded
    count = 1 if axis is None else tensor.shape[axis]
    if not len(grid.scale) == len(low) == len(high) == count:
        return None
    steps = 255 if dtype is DType.uint8 else 2 * dtype.limits[1]
    if not np.allclose(high - low, steps * grid.scale, rtol=1e-4, atol=0):
        return None
    grid = replace(grid, dtype=dtype, axis=axis or 0)
    floor, ceiling, step = (grid.spread(x, len(tensor.shape)) for x in (low, high, grid.scale))
    return (
        grid if np.all((tensor.values > floor - step) & (tensor.values < ceiling + step)) else None
    )


def dequantized(weights: Tensor) -> Tensor:
    """Rounded weights as floats that remember their grid, as QuantizeDequantizeWeights writes."""
    assert weights.data is not None and weights.grid and weights.recorded
    grid, rank = weights.grid, len(weights.shape)
    values = weights.data.astype(np.float32) * grid.spread(grid.scale, rank)
    if weights.dtype is DType.uint8:
        values += grid.spread(weights.recorded[0], rank)
    return replace(weights, dtype=DType.float32, data=values)


def with_rounded_weights(model: Model, precision_of: Callable[[Operator], Precision]) -> Model:
    """The float model with each layer's weights moved onto their grid."""
    changes = {}
    for op in model.operators:
        layer, precision = LAYERS.get(op.code), precision_of(op)
        if layer and precision is not FLOAT and op.sources[layer.weights].is_float:
            weights = round_weights(
                op.sources[layer.weights], precision.weights, precision.granularity, layer.axis
            )
            changes[op] = [op.with_inputs({layer.weights: dequantized(weights)})]
    return model.replacing(changes)


def with_stored_weights(model: Model, source: Model) -> Model:
    """The float model, with the integer weights back that loading turned into floats."""
    hybrids = {
        op.layer: {index: op.sources[index]}
        for op in source.operators
        if op.code in LAYERS and op.sources[index := LAYERS[op.code].weights].is_quantized
    }
    layers = (op for op in model.operators if op.layer in hybrids and op.code in LAYERS)
    return model.replacing({op: [op.with_inputs(hybrids[op.layer])] for op in layers})


def without_overflow(fit: Fit, axis: int, source: Grid, accumulator_bits: int) -> Tensor:
    """The weights, on a coarser scale in each channel whose sum could leave the accumulator."""
    weights, grid = fit.weights, fit.weights.grid
    assert grid is not None
    channels = weights.shape[axis]
    room = 0.999 * 2.0 ** (accumulator_bits - 1)
    reach = max(np.abs(source.span)) / float(source.scale[0])
    bias = np.zeros(1) if fit.bias is None else np.abs(fit.bias.reshape(-1), dtype=np.float64)
    bias /= float(source.scale[0])
    terms = weights.size // channels
    if np.all(bias / grid.scale + reach * terms * 2.0**weights.dtype.bits < room):
        return weights
    real = weights.values
    sums = np.abs(np.moveaxis(real, axis, 0)).reshape(channels, -1).sum(1, dtype=np.float64)
    needed = (bias + reach * sums) / room
    needed = needed if len(grid.scale) > 1 else needed.max(keepdims=True)
    if np.all(needed <= grid.scale):
        return weights
    # Rounding can add up to as much again to the weights' sum.
    scale = np.where(needed > grid.scale, 2 * needed, grid.scale)
    coarser = Grid.of(grid.dtype, scale, grid.zero_point, grid.axis)
    return stored(weights, round_onto(real, coarser), coarser)
