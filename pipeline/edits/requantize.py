"""Requantize: the same real values in uint8, by adding 128 to every int8 value and zero point."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pipeline.edits.edit import Edit
from pipeline.errors import UserError
from pipeline.graph import DType, Grid, Model, Tensor
from pipeline.targets import Target


class Requantize(Edit):
    """This edit turns an int8 model into a uint8 one that has the same real values."""

    def apply(self, model: Model, target: Target, note: Callable[[str], None]) -> Model:
        types = {tensor.dtype for tensor in model.activations if tensor.is_quantized}
        if DType.int8 not in types or DType.int16 in types:
            raise UserError(
                "Requantize needs a model with int8 activations, but this one's are "
                f"{' and '.join(sorted(map(str, types))) or 'float32'}. "
                "quantize=QuantizeWithMinMax makes a uint8 model from a float one."
            )
        changes = {t: _unsigned(t) for t in model.tensors if t.grid and t.is_quantized}
        result = model.rewired(changes)
        target.check_requantized(result)
        return result


def _unsigned(tensor: Tensor) -> Tensor:
    """Make an int8 tensor uint8, and mend the channel axis that old converters give a bias."""
    grid, data = tensor.grid, tensor.data
    assert grid is not None
    grid = replace(grid, axis=0) if len(tensor.shape) == 1 else grid
    if tensor.dtype is DType.int8:
        grid = Grid.of(DType.uint8, grid.scale, grid.zero_point + 128, grid.axis)
        data = None if data is None else np.asarray(data.view(np.uint8) ^ 0x80)
    return replace(tensor, dtype=grid.dtype, grid=grid, data=data)
