"""Tensors, their element types and their integer grids."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import auto
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.util.choice import Choice

Array = NDArray[Any]
Range = tuple[float, float]
FLT_MAX = float(np.finfo(np.float32).max)


class DType(Choice):
    """Element types, named as in the schemas. `other` is one that only passes through."""

    float32 = auto()
    float16 = auto()
    float64 = auto()
    int4 = auto()
    uint4 = auto()
    int8 = auto()
    uint8 = auto()
    int16 = auto()
    uint16 = auto()
    int32 = auto()
    uint32 = auto()
    int64 = auto()
    uint64 = auto()
    bool = auto()
    complex64 = auto()
    other = auto()

    @property
    def numpy(self) -> np.dtype[Any]:
        """How values are held in memory: 4-bit ones take a byte each, `other` is raw bytes."""
        return _HELD_AS[self]

    @property
    def bits(self) -> int:
        return 4 if self in (DType.int4, DType.uint4) else 8 * self.numpy.itemsize

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and highest value of an integer type."""
        if self.numpy.kind == "u":
            return 0, 2**self.bits - 1
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1


_HELD_AS = {
    dtype: np.dtype({"int4": "i1", "uint4": "u1", "other": "u1"}.get(dtype.name, dtype.name))
    for dtype in DType
}


@dataclass(frozen=True, eq=False, slots=True)
class Grid:
    """A grid maps integers to (integer - zero_point) * scale, per tensor or along `axis`."""

    dtype: DType
    scale: Array
    zero_point: Array
    axis: int = 0
    block: int = 0
    """If not 0, each run of this many values, in row-major order, has a scale. Zero is 0."""

    @staticmethod
    def in_blocks(dtype: DType, scale: Array, block: int) -> "Grid":
        scales = np.asarray(scale, np.float16).reshape(-1)
        return Grid(dtype, scales, np.zeros(1, np.int64), 0, block)

    @staticmethod
    def of(dtype: DType, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int = 0) -> "Grid":
        scales = np.array(scale, np.float32).reshape(-1)
        zeros = np.empty(scales.shape, np.int64)
        zeros[:] = np.reshape(zero_point, -1)
        return Grid(dtype, scales, zeros, axis)

    def _key(self) -> tuple[object, ...]:
        axis = self.axis if len(self.scale) > 1 else 0
        return self.dtype, self.scale.tobytes(), self.zero_point.tobytes(), axis, self.block

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        if len(self.scale) > 1:
            return f"{self.dtype} with {len(self.scale)} scales"
        return f"{self.dtype} with scale {self.scale[0]:.6g} and zero point {self.zero_point[0]}"

    def spread(self, entries: Array, rank: int) -> Array:
        """Per-channel `entries`, shaped to broadcast against a tensor of this rank."""
        shape = [1] * rank
        if len(entries) > 1:
            shape[self.axis if rank > 1 else 0] = -1
        return entries.reshape(shape)

    def real(self, integers: Array) -> Array:
        wide = np.float64 if integers.itemsize > 2 else np.float32
        values: Array = np.array(integers, wide, order="C" if self.block else "K")
        if self.block:
            values.reshape(-1, self.block)[:] *= self.scale.astype(wide)[:, None]
            return values
        values -= self.spread(self.zero_point.astype(wide), values.ndim)
        values *= self.spread(self.scale, values.ndim)
        return values.astype(np.float32, copy=False)

    @property
    def span(self) -> Range:
        """The real values that a per-tensor grid covers."""
        low, high = self.dtype.limits
        scale, zero = float(self.scale[0]), int(self.zero_point[0])
        return (low - zero) * scale, (high - zero) * scale


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Tensor:
    """A tensor is a value in a graph, compared by identity, as names may repeat or be empty."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    data: Array | None = None
    grid: Grid | None = None
    recorded: tuple[Array, Array] | None = None
    """The min and max stored in the file."""
    shape_signature: tuple[int, ...] | None = None
    """The shape with -1 for each dynamic dimension, if the file has one."""
    extra: Mapping[str, Any] = field(default_factory=dict)
    """Schema fields that only the reader and the writer understand."""

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.dtype}, {list(self.shape)})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bits // 8

    @property
    def is_float(self) -> bool:
        return self.dtype is DType.float32

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    @property
    def is_variable(self) -> bool:
        return bool(self.extra.get("isVariable"))

    @property
    def is_sparse(self) -> bool:
        """Whether `data` holds only the stored values. A loaded model has no such tensor."""
        return "sparsity" in self.extra

    @property
    def is_dynamic(self) -> bool:
        return -1 in (self.shape_signature or ())

    @property
    def is_quantized(self) -> bool:
        return self.grid is not None and self.dtype.numpy.kind in "iu"

    @property
    def values(self) -> Array:
        """A constant's real values."""
        assert self.data is not None
        return self.grid.real(self.data) if self.grid and self.is_quantized else self.data

    @property
    def block(self) -> int:
        """The size of the blocks that have a scale each, or 0."""
        return self.grid.block if self.grid else 0

    def rows(self, index: Array | slice) -> Array:
        """The real values of some rows of a constant matrix, with the others left unread."""
        assert self.data is not None
        if not (self.grid and self.is_quantized):
            return self.data[index]
        grid = self.grid
        if grid.block:
            grid = replace(grid, scale=grid.scale.reshape(self.shape[0], -1)[index].reshape(-1))
        elif len(grid.scale) > 1 and grid.axis == 0:
            grid = replace(grid, scale=grid.scale[index], zero_point=grid.zero_point[index])
        return grid.real(self.data[index])

    def like(self, name: str, dtype: DType = DType.float32, grid: Grid | None = None) -> "Tensor":
        """A new activation of this shape."""
        return Tensor(name, dtype, self.shape, None, grid, None, self.shape_signature)


def constant(name: str, values: ArrayLike, dtype: DType = DType.float32) -> Tensor:
    data = np.asarray(values, dtype.numpy)
    return Tensor(name, dtype, data.shape, data)


def ends(span: Range) -> tuple[Array, Array]:
    """Convert a range to the form of `Tensor.recorded`."""
    return np.array(span[:1], np.float32), np.array(span[1:], np.float32)


def stored(tensor: Tensor, integers: Array, grid: Grid) -> Tensor:
    """A constant with these integers on this grid, in place of its values."""
    return replace(tensor, dtype=grid.dtype, data=integers, grid=grid, recorded=None)
