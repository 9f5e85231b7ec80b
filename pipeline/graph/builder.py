"""Writes float operators, for rewrites that put several in the place of one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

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
        """An operator into the given tensor, or into a new one of the given shape."""
        made = shape
        if not isinstance(made, Tensor):
            name = self.layer and f"{self.layer}/{code.lower()}_{len(self.operators)}"
            made = Tensor(name, DType.float32, tuple(made))
        table = table or _TABLES.get(code)
        options = Options(table, fields) if table else None
        self.operators.append(Operator(code, tuple(inputs), (made,), options, self.layer))
        return made

    def map(self, code: str, *operands: Tensor | float, into: Tensor | None = None) -> Tensor:
        """An elementwise operator."""
        inputs = [x if isinstance(x, Tensor) else constant("", x) for x in operands]
        shapes = {tensor.shape for tensor in inputs} - {()}
        shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
        return self.add(code, inputs, into or shape)

    def reduce(
        self, code: str, source: Tensor, axes: Sequence[int], *, keep: bool = False
    ) -> Tensor:
        sizes = enumerate(source.shape)
        shape = [1 if i in axes else size for i, size in sizes if keep or i not in axes]
        inputs = source, constant("", axes, DType.int32)
        return self.add(code, inputs, shape, "ReducerOptions", keepDims=keep)

    def reshape(self, source: Tensor, shape: Sequence[int], into: Tensor | None = None) -> Tensor:
        """One size may be -1."""
        rest = source.size // max(abs(int(np.prod(shape))), 1)
        known = [rest if size < 0 else size for size in shape]
        return self.add("RESHAPE", (source, constant("", shape, DType.int32)), into or known)

    def split(self, source: Tensor, axis: int, count: int) -> tuple[Tensor, ...]:
        shape = tuple(size // count if i == axis else size for i, size in enumerate(source.shape))
        parts = tuple(Tensor("", DType.float32, shape) for _ in range(count))
        inputs = constant("", axis, DType.int32), source
        options = Options("SplitOptions", {"numSplits": count})
        self.operators.append(Operator("SPLIT", inputs, parts, options, self.layer))
        return parts

    def concatenate(self, parts: Sequence[Tensor], axis: int, into: Tensor | None = None) -> Tensor:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.add("CONCATENATION", parts, into or shape, "ConcatenationOptions", axis=axis)
