"""Any weighted operator is a matrix product, with its weights as rows and its input as patches."""

import math

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.graph import Array, Operator

_SAME_PADDING = 0


class Patches:
    """Reshapes weights to [group, output, depth], and inputs to [group, row, depth]."""

    def __init__(self, op: Operator, seed: int) -> None:
        self.op, self.seed, self.shape = op, seed, op.weights.shape
        self.window = self.shape[1:3] if len(self.shape) == 4 else (1, 1)
        self.channels = self.shape[-1]
        if len(self.shape) == 4:
            self.channels = op.data_input.shape[-1]
        depthwise = op.code == "DEPTHWISE_CONV_2D"
        self.groups = self.channels if depthwise else self.channels // self.shape[-1]
        self.depth = math.prod(self.window) * self.channels // self.groups
        self.count = 1
        """How many patches to take from each sample."""
        self._draws: dict[tuple[tuple[int, ...], int], tuple[Array, Array | None]] = {}

    def matrix(self, weights: Array) -> Array:
        rows = np.moveaxis(weights, self.op.channel_axis, 0)
        return rows.reshape(self.groups, -1, self.depth)

    def weights(self, matrix: Array) -> Array:
        axis = self.op.channel_axis
        rest = [size for i, size in enumerate(self.shape) if i != axis]
        return np.ascontiguousarray(np.moveaxis(matrix.reshape(-1, *rest), 0, axis))

    def take(self, index: int, values: Array) -> Array:
        """Take patches [group, row, depth], at positions that depend only on the sample's index."""
        key = values.shape, index % TUNING.patch_draws
        if key not in self._draws:
            self._draws[key] = self._draw(*key)
        pixels, outside = self._draws[key]
        patches = values.reshape(-1, self.channels).take(pixels, axis=0)
        if outside is not None:
            patches[outside] = 0
        grouped = patches.reshape(*pixels.shape, self.groups, self.channels // self.groups)
        return np.ascontiguousarray(grouped.transpose(2, 0, 1, 3)).reshape(
            self.groups, len(pixels), self.depth
        )

    def _draw(self, shape: tuple[int, ...], draw: int) -> tuple[Array, Array | None]:
        """The pixel under each tap of some output positions, and which taps lie in the padding."""
        random = np.random.default_rng([self.seed, draw])

        def some(total: int) -> Array:
            return np.sort(random.choice(total, min(self.count, total), replace=False))

        if self.op.code == "FULLY_CONNECTED":
            return some(math.prod(shape) // self.channels)[:, None], None
        down, across = (self._taps(axis, shape[1 + axis]) for axis in (0, 1))
        sizes = shape[0], len(down), len(across)
        image, y, x = np.unravel_index(some(math.prod(sizes)), sizes)
        ys, xs = down[y][:, :, None], across[x][:, None, :]
        flat = len(y), math.prod(self.window)
        pixels = ((image[:, None, None] * shape[1] + ys) * shape[2] + xs).reshape(flat)
        outside = ((ys < 0) | (xs < 0)).reshape(flat)
        return np.where(outside, 0, pixels), outside if outside.any() else None

    def _taps(self, axis: int, size: int) -> Array:
        """Along one axis, the input index for each output index and tap; -1 where there is none."""
        op, taps = self.op, np.arange(self.window[axis])
        stride = op.option(f"stride{'HW'[axis]}")
        same = op.option("padding", _SAME_PADDING) == _SAME_PADDING
        if op.code == "TRANSPOSE_CONV":
            full = (size - 1) * stride + len(taps)
            # Several output sizes suit one input; a dynamic input keeps the file's difference.
            grown = size - op.operands[2].shape[1 + axis]
            count = op.outputs[0].shape[1 + axis] + grown * stride
            spot = np.arange(count)[:, None] + same * (max(full - count, 0) // 2) - taps
            indices = np.where(spot % stride == 0, spot // stride, -1)
        else:
            taps = taps * op.option(f"dilation{'HW'[axis]}Factor", 1)
            count = -(-(size if same else size - taps[-1]) // stride)
            padding = max((count - 1) * stride + taps[-1] + 1 - size, 0) // 2
            indices = np.arange(count)[:, None] * stride - padding + taps
        return np.where((indices >= 0) & (indices < size), indices, -1)
