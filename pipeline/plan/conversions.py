"""Writes the operators that a plan puts between the source's own."""

from collections import Counter
from dataclasses import replace

from pipeline.graph import DType, Graph, Operator, Tensor, constant
from pipeline.plan.arithmetic import round_onto
from pipeline.plan.weights import stored
from pipeline.targets import Target
from pipeline.targets.versions import conversion_version, integer_version

# LiteRT's QUANTIZE counts steps in an int32 before it saturates.
MOST_STEPS = 2.0**30


class Inserter:
    """Collects the operators of one graph, and names the tensors that it adds."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        self.operators: list[Operator] = []
        self.names = Counter(tensor.name for tensor in graph.tensors)

    def unique(self, name: str) -> str:
        self.names[name] += 1
        return name if self.names[name] == 1 else self.unique(f"{name}_{self.names[name]}")

    def convert(self, source: Tensor, made: Tensor, peak: float) -> None:
        """QUANTIZE or DEQUANTIZE. `peak` is the largest magnitude that a float source has."""
        if self.target.native and made.grid:
            peak = max(map(abs, source.grid.span)) if source.grid else peak
            if peak > MOST_STEPS * float(made.grid.scale[0]):
                if source.grid:
                    real = source.like(self.unique(f"{source.name}_Dequantize"))
                    self.convert(source, real, peak)
                    source = real
                low, high = made.grid.span
                source = self.bound(self.bound(source, "MAXIMUM", low), "MINIMUM", high)
        code = "QUANTIZE" if made.grid else "DEQUANTIZE"
        version = conversion_version(source, made) if self.target.native else 1
        self.operators.append(Operator(code, (source,), (made,), version=version))

    def bound(self, source: Tensor, code: str, limit: float) -> Tensor:
        """A MAXIMUM or a MINIMUM with one value, in the source's own type if the target has it."""
        name = f"{source.name}_{code.title()}"
        value = constant(self.unique(f"{name}_limit"), limit)
        if source.grid:
            value = stored(value, round_onto(value.values, source.grid), source.grid)
        made = source.like(self.unique(name), source.dtype, source.grid)
        op = Operator(code, (source, value), (made,))
        if source.dtype is not DType.float32:
            if (rule := self.target.rule(op)) is None:
                return source
            op = replace(op, version=integer_version(op, rule)) if self.target.native else op
        self.operators.append(op)
        return made
