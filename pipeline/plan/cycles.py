"""Costs in the cycles that an NPU's compiler estimates."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property

from pipeline.graph import DType, Graph, Grid, Mode, Model, Operator, Tensor
from pipeline.plan.costs import Costs
from pipeline.plan.recipe import Recipe
from pipeline.targets import Target


@dataclass(frozen=True)
class Cycles(Costs):
    """Prices a layer by compiling the whole model in each mode, so that fusion is counted.

    The sum for a mix of modes is only near the compiler's figure for it, which `total` gives.
    """

    figure = "cycles"
    recipe: Recipe = field(repr=False)

    def operator(self, op: Operator, mode: Mode) -> float:
        if not mode.is_integer:  # It runs on the CPU, where counted work is the only guide.
            return super().operator(op, mode)
        return self._layers(mode)[op.layer] / self._operators[op.layer]

    def conversion(self, tensor: Tensor, bits: int) -> float:
        return (
            self._conversion(tensor.shape, bits) if bits < 32 else super().conversion(tensor, bits)
        )

    def total(self, model: Model, target: Target) -> float:
        return sum(target.runtime.cycles(model).values())

    @cached_property
    def _operators(self) -> Mapping[str, int]:
        return Counter(op.layer for op in self.recipe.model.operators)

    @cached_property
    def _layers(self) -> Callable[[Mode], Mapping[str, float]]:
        return cache(lambda mode: layer_cycles(self.recipe, mode))

    @cached_property
    def _conversion(self) -> Callable[[tuple[int, ...], int], float]:
        def compiled(shape: tuple[int, ...], bits: int) -> float:
            types = (DType.int16, DType.int8)[:: 1 if bits == 8 else -1]
            x, y = (Tensor("", t, shape, grid=Grid.of(t, 2.0**-t.bits)) for t in types)
            graph = Graph((x,), (y,), (Operator("QUANTIZE", (x,), (y,)),))
            return self.total(Model((graph,)), self.recipe.scheme.target)

        return cache(compiled)


def counts_cycles(target: Target) -> bool:
    return "cycles" in target.runtime.measures


def layer_cycles(recipe: Recipe, mode: Mode) -> Mapping[str, float]:
    """The cycles of each layer, where all have one mode or the nearest that they can have."""
    target, operators = recipe.scheme.target, recipe.model.operators
    unable = {op.layer for op in operators if not recipe.resolve(op, mode).is_integer}
    layers = {op.layer: mode for op in operators if op.layer not in unable}
    cycles: dict[str, float] = defaultdict(float)
    for op, count in target.runtime.cycles(recipe.build(layers)).items():
        cycles[op.layer] += count
    return cycles
