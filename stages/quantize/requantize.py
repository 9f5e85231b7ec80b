"""Requantize: the same real values in uint8, by adding 128 to every int8 value and zero point."""

from dataclasses import replace

import numpy as np

from pipeline.errors import UserError, some
from pipeline.graph import DType, Grid, Model, Tensor
from pipeline.targets import Target, circle
from pipeline.targets.verify import verify
from stages.quantize.step import Step

# The operators whose uint8 kernel in LiteRT gives what the int8 one does.
LITERT_UINT8 = frozenset(
    """ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED
    GATHER HARD_SWISH LEAKY_RELU LOGISTIC MAX_POOL_2D MAXIMUM MEAN MINIMUM MUL PACK PAD RELU RELU6
    RESHAPE RESIZE_BILINEAR SHAPE SLICE SOFTMAX SPLIT SQUEEZE STRIDED_SLICE SUB TANH
    TRANSPOSE""".split()  # noqa: SIM905
)


class Requantize(Step):
    keys = ("input_model_dtype", "output_model_dtype")

    def check(self, model: Model, *, first: bool) -> None:
        if first:
            self.conversion(DType.int8, DType.uint8)

    def __call__(self, model: Model) -> Model:
        types = {tensor.dtype for tensor in model.activations if tensor.is_quantized}
        if DType.int8 not in types or DType.int16 in types:
            raise UserError(
                "Requantize needs a model with int8 activations, but this one's are "
                f"{' and '.join(sorted(map(str, types))) or 'float32'}. "
                "quantize=QuantizeWithMinMax makes a uint8 model from a float one."
            )
        changes = {t: _unsigned(t) for t in model.tensors if t.grid and t.is_quantized}
        result = model.rewired(changes)
        if self.target is not circle.TARGET:
            self.require_kernels(result)
        return result

    def require_kernels(self, model: Model) -> None:
        advice = "Use target=circle."
        if found := [t.name for t in model.tensors if t.grid and len(t.grid.scale) > 1]:
            raise UserError(
                f"target={self.target.name} cannot run uint8 with a scale for each channel, as "
                f"{some(found, 2)} would have. {advice}"
            )
        verify(model, _uint8_kernels(self.target) if self.target.native else self.target, advice)


def _uint8_kernels(litert: Target) -> Target:
    rules = {code: rule for code, rule in litert.rules.items() if code in LITERT_UINT8}
    return replace(litert, rules=rules, weights={DType.uint8: DType.uint8})


def _unsigned(tensor: Tensor) -> Tensor:
    """Old converters also give a bias the channel axis of its weights, which is mended here."""
    grid, data = tensor.grid, tensor.data
    assert grid is not None
    grid = replace(grid, axis=0) if len(tensor.shape) == 1 else grid
    if tensor.dtype is DType.int8:
        grid = Grid.of(DType.uint8, grid.scale, grid.zero_point + 128, grid.axis)
        data = None if data is None else np.asarray(data.view(np.uint8) ^ 0x80)
    return replace(tensor, dtype=grid.dtype, grid=grid, data=data)
