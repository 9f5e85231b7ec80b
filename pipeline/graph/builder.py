"""Writes float operators, for rewrites that put several in the place of one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipeline.graph.operator import Operator, Options
from pipeline.graph.tensor import DType, Tensor, constant

_TABLES = {"ADD": "AddOptions", "SUB": "SubOptions", "MUL": "MulOptions", "DIV": "DivOptions"}


class Builder:
    """Collects operators. New tensors are named after `layer`, to which the operators belong."""

    def __init__(self, layer: str = "") -> None:
        self.layer = layer
        self.operators: list[Operator] = []

    def add(
        self,
        code: str,
        inputs: Sequence[Tensor | None],
        shape: Sequence[int] | Tensor,
        table: str | None = None,
        **fields: Any,
    ) -> Tensor:
        """Add an operator that writes the given tensor, or a new one of the given shape."""
        made = shape
        if not isinstance(made, Tensor):
            name = self.layer and f"{self.layer}/{code.lower()}_{len(self.operators)}"
            made = Tensor(name, DType.float32, tuple(made))
        table = table or _TABLES.get(code)
        options = Options(table, fields) if table else None
        self.operators.append(Operator(code, tuple(inputs), (made,), options, self.layer))
        return made

    def map(self, code: str, *operands: Tensor | float, into: Tensor | None = None) -> Tensor:
        """Add an elementwise operator. Numbers among the operands become constants."""
        inputs = [x if isinstance(x, Tensor) else constant("", x) for x in operands]
        shapes = {tensor.shape for tensor in inputs} - {()}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
        return self.add(code, inputs, into or shape)

    def reduce(self, code: str, x: Tensor, axes: Sequence[int], *, keep: bool = False) -> Tensor:
        sizes = enumerate(x.shape)
        shape = [1 if i in axes else size for i, size in sizes if keep or i not in axes]
        inputs = x, constant("", axes, DType.int32)
        return self.add(code, inputs, shape, "ReducerOptions", keepDims=keep)

    def reshape(self, x: Tensor, shape: Sequence[int], into: Tensor | None = None) -> Tensor:
        """Add a RESHAPE. One size may be -1."""
        rest = x.size // max(abs(int(np.prod(shape))), 1)
        known = [rest if size < 0 else size for size in shape]
        return self.add("RESHAPE", (x, constant("", shape, DType.int32)), into or known)

    def slice(
        self, x: Tensor, begin: ArrayLike, size: ArrayLike, into: Tensor | None = None
    ) -> Tensor:
        """Add a SLICE. A size of -1 takes the rest of its axis."""
        inputs = x, constant("", begin, DType.int32), constant("", size, DType.int32)
        shape = np.where(np.less(size, 0), np.subtract(x.shape, begin), size)
        return self.add("SLICE", inputs, into or shape.tolist())

    def split(self, x: Tensor, axis: int, count: int) -> tuple[Tensor, ...]:
        shape = tuple(size // count if i == axis else size for i, size in enumerate(x.shape))
        parts = tuple(Tensor("", DType.float32, shape) for _ in range(count))
        inputs = constant("", axis, DType.int32), x
        options = Options("SplitOptions", {"numSplits": count})
        self.operators.append(Operator("SPLIT", inputs, parts, options, self.layer))
        return parts

    def concatenate(self, parts: Sequence[Tensor], axis: int, into: Tensor | None = None) -> Tensor:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.add("CONCATENATION", parts, into or shape, "ConcatenationOptions", axis=axis)
