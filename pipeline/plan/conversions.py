"""Writes the operators that a plan puts between the model's own."""

from collections import Counter

from pipeline.graph import Graph, Operator, Tensor, constant
from pipeline.graph.arithmetic import round_onto
from pipeline.graph.tensor import stored
from pipeline.targets import Target


class Inserter:
    """Collects the operators of one graph, and names the tensors that it adds."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        self.operators: list[Operator] = []
        self.names = Counter(tensor.name for tensor in graph.tensors)

    def unique(self, name: str) -> str:
        self.names[name] += 1
        return name if self.names[name] == 1 else self.unique(f"{name}_{self.names[name]}")

    def convert(self, before: Tensor, after: Tensor, peak: float = 0.0) -> None:
        """Add a QUANTIZE or a DEQUANTIZE. `peak` is the largest magnitude of a float input."""
        peak = max(map(abs, before.grid.span)) if before.grid and after.grid else peak
        if after.grid and peak > self.target.most_quantize_steps * float(after.grid.scale[0]):
            low, high = after.grid.span
            real = self.dequantized(before) if before.grid else before
            before = self.bound(self.bound(real, "MAXIMUM", low), "MINIMUM", high)
        self.operators.append(
            Operator("QUANTIZE" if after.grid else "DEQUANTIZE", (before,), (after,))
        )

    def dequantized(self, tensor: Tensor) -> Tensor:
        real = tensor.like(self.unique(f"{tensor.name}_Dequantize"))
        self.convert(tensor, real)
        return real

    def bound(self, tensor: Tensor, code: str, limit: float) -> Tensor:
        """Add a MAXIMUM or MINIMUM with `limit`, unless the target has none for this type."""
        name = f"{tensor.name}_{code.title()}"
        value = constant(self.unique(f"{name}_limit"), limit)
        if tensor.grid:
            value = stored(value, round_onto(value.values, tensor.grid), tensor.grid)
        made = tensor.like(self.unique(name), tensor.dtype, tensor.grid)
        op = Operator(code, (tensor, value), (made,))
        if tensor.grid and not self.target.kernel(op, self.target.mode_of(op)):
            return tensor
        self.operators.append(op)
        return made
