"""circle-mpqsolver's search: one cut in depth, with 16 bits on one side of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pipeline.config import Side
from pipeline.config.tuning import TUNING
from pipeline.engine.layer_errors import layer_errors
from pipeline.engine.work import work_of
from pipeline.errors import UserError
from pipeline.formats.one.visq import read_visq
from pipeline.graph import Graph, Mode, Operator
from pipeline.plan.recipe import Layers
from pipeline.run.cache import Arrays
from pipeline.targets import Target
from stages.solve.goal import ErrorRatio, Goal
from stages.solve.search import Search
from stages.solve.solver import Solver


def depths(graph: Graph) -> tuple[dict[Operator, int], int]:
    """The longest path from an input to each operator, and to the deepest node.

    As in ONE, a graph output is a node, and so is each output of an operator that has several.
    """
    tensors = dict.fromkeys(graph.inputs, 0)
    depth = {}
    for op in graph.operators:
        if reached := [tensors[tensor] for tensor in op.operands if tensor in tensors]:
            depth[op] = max(reached) + 1
            tensors |= dict.fromkeys(op.outputs, depth[op] + (len(op.outputs) > 1))
    return depth, max(tensors.get(tensor, 0) for tensor in graph.outputs) + 1


@dataclass
class Bisection(Solver):
    """Searches for the depth at which to cut the model into a narrow and a wide side."""

    takes_sides = True

    def default_goal(self) -> Goal:
        return ErrorRatio("qerror_ratio", 0.5)

    @cached_property
    def visq(self) -> dict[str, float] | None:
        return read_visq(Path(self.visq_file).expanduser()) if self.visq_file else None

    def check(self, target: Target) -> None:
        super().check(target)
        if self.visq is not None and self.side is not Side.auto:
            raise UserError(f"solver.visq_file and solver.side={self.side} both choose the side.")

    def solve(self, search: Search) -> Layers:
        if self.visq_file:
            search.run.reads("solver.visq_file", Path(self.visq_file).expanduser())
            if not any(t.name in (self.visq or ()) for t in search.recipe.model.activations):
                raise UserError(f"solver.visq_file {self.visq_file} names no layer of this model.")
        search.begin()
        low, high = search.narrow, search.wide
        if self.max_bytes is not None and search.over_budget(search.uniform(low)):
            low, high = search.smallest, low
        narrow, wide = search.uniform(low), search.uniform(high)
        search.require_room(narrow)
        if search.goal:
            if search.meets(narrow):
                return narrow
            if search.meets(wide):
                chosen = self.bisect(search, narrow, high, search.meets, widest=False)
                chosen = wide if chosen is None else chosen
                if not search.over_budget(chosen):
                    return chosen
            elif not search.over_budget(wide):
                return search.settle(wide)
        chosen = self.bisect(search, narrow, high, lambda x: not search.over_budget(x), widest=True)
        chosen = narrow if chosen is None else chosen
        return search.settle(chosen) if search.goal else chosen

    def bisect(
        self,
        search: Search,
        narrow: Layers,
        wide: Mode,
        passes: Callable[[Layers], bool],
        *,
        widest: bool,
    ) -> Layers | None:
        """Find the passing cut with the most wide layers if `widest`, and else with the fewest."""
        model = search.recipe.model
        depth, deepest = depths(model.main)
        for op in reversed(model.operators):  # The layers of a body lie as deep as its caller.
            for index in op.subgraphs if op in depth else ():
                depth |= dict.fromkeys(model.graphs[index].operators, depth[op])
        front = self.in_front(search, depth, deepest)
        search.record["side"] = "front" if front else "back"
        tried: dict[int, Layers | None] = {}

        def attempt(cut: int) -> bool:
            side = {op.layer: wide for op, d in depth.items() if (d <= cut if front else d >= cut)}
            rest = {name: mode for name, mode in narrow.items() if name not in side}
            layers = search.choice(rest | side)  # In one call, as a cut may part a weight's users.
            search.step(layers)
            tried[cut] = layers if passes(layers) else None
            return tried[cut] is not None

        low, high = 0, deepest
        while (cut := (low + high) // 2) not in tried:
            fewer = attempt(cut) != widest
            low, high = (low, cut) if fewer == front else (cut, high)
        # The error need not fall with each further layer, so a failed cut may hide a better one.
        failed = [cut for cut, layers in tried.items() if layers is None]
        work = work_of(model.operators, len(search.calibration.scorer.samples))
        if failed and work < TUNING.extra_cut_work and not widest:
            cut = min(failed) - 1 if front else max(failed) + 1
            if 0 < cut < deepest and cut not in tried:
                attempt(cut)
        passed = [cut for cut, layers in tried.items() if layers is not None]
        if not passed:
            return None
        best = search.record["cut"] = min(passed) if front != widest else max(passed)
        return tried[best]

    def in_front(self, search: Search, depth: dict[Operator, int], deepest: int) -> bool:
        """`auto` widens the half whose layers have the larger total absolute error."""
        if self.side is not Side.auto:
            return self.side is Side.front
        errors = self.visq or self.errors_by_name(search)
        halves = [0.0, 0.0]
        for op, deep in depth.items():
            halves[deep >= deepest / 2] += sum(errors.get(t.name, 0.0) for t in op.outputs)
        return halves[0] > halves[1]

    def errors_by_name(self, search: Search) -> dict[str, float]:
        def measure() -> Arrays:
            quantized = search.build(search.uniform(search.narrow))
            samples = search.calibration.scorer.samples.spread(TUNING.side_samples)
            errors = layer_errors(search.recipe.model, quantized, samples)
            return {
                "names": np.array([error.tensor.name for error in errors], str),
                "errors": np.array([error.tae.mean() for error in errors]),
            }

        kept = search.memo(measure, "layer totals")
        return dict(zip(kept["names"].tolist(), kept["errors"].tolist(), strict=True))
