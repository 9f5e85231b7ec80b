"""The choice of precisions as an integer program.

Each free layer has one binary variable for each level above its lowest: it is at least there.
Noise, conversions and budgets are all linear in those.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise

import numpy as np

from pipeline.graph import Array, Operator, Tensor
from pipeline.graph.liveness import Liveness
from pipeline.plan.fill import touches_float
from pipeline.plan.levels import level_of
from pipeline.plan.recipe import Layers
from pipeline.targets import Precision
from stages.solve.costs import Costs, constant_bytes
from stages.solve.linear import ONE, Linear, System, combined, minus, value_of
from stages.solve.search import Search
from stages.solve.sources import Source

# What a conversion adds to the file beside its name: a tensor with a grid, and an operator.
_CONVERSION_BYTES = 160


class Program:
    def __init__(
        self, search: Search, levels: Sequence[int], sources: Sequence[Source], costs: Costs
    ) -> None:
        self.search, self.system, self.nearest = search, System(), cache(search.recipe.nearest)
        self.solve, self.reaches = self.system.minimize, cache(self._reaches)
        self.operators = [op for op in search.recipe.model.operators if touches_float(op)]
        self.by_layer: dict[str, list[Operator]] = defaultdict(list)
        for op in self.operators:
            self.by_layer[op.layer].append(op)
        allowed = {p: search.allowed(p) for p in map(search.levels.__getitem__, levels)}
        settled, default = search.recipe.layers({}), search.recipe.scheme.default
        self.options = {
            layer: self._options(
                operators,
                [p for p in allowed if layer in allowed[p]] or [settled.get(layer, default)],
            )
            for layer, operators in self.by_layer.items()
        }
        """By layer, each precision that it may have, and whether it is at least there."""
        self.conversions = self._conversions()
        running = [(1.0, self.amount(op, partial(costs.operator, op))) for op in self.operators]
        converting = [(costs.conversion(tensor), x) for tensor, x in self.conversions.items()]
        self.cost = combined([*running, *converting])
        stays = [(source.noise, self._stays(source)) for source in sources]
        parts = range(len(search.bench.scorer.parts))
        self.noises = [combined((noise[part], x) for noise, x in stays) for part in parts]

    def _options(
        self, operators: list[Operator], wanted: list[Precision]
    ) -> list[tuple[Precision, Linear]]:
        """Of the precisions that come to the same, only the one nearest the default."""
        home = level_of(self.search.recipe.scheme.default)
        distinct = {}
        for precision in sorted(wanted, key=lambda p: -abs(level_of(p) - home)):
            found = [(op, self.nearest(op, precision)) for op in operators]
            distinct[tuple(p if op.macs else p.dtype for op, p in found)] = precision
        kept = [precision for precision in wanted if precision in distinct.values()]
        steps = [self.system.choice() for _ in kept[1:]]
        self.system.rows += [minus(higher, lower) for lower, higher in pairwise(steps)]
        return list(zip(kept, [ONE, *steps], strict=True))

    def amount(self, op: Operator, of: Callable[[Precision], float]) -> Linear:
        """Something that depends on the precision in which an operator runs."""
        options = self.options[op.layer]
        amounts = [0.0, *(of(self.nearest(op, precision)) for precision, _ in options)]
        rises = (after - before for before, after in pairwise(amounts))
        return combined(zip(rises, (step for _, step in options), strict=True))

    def _reaches(self, op: Operator, level: int) -> Linear:
        return self.amount(op, lambda precision: level_of(precision) >= level)

    def _stays(self, source: Source) -> Linear:
        operators = (op for layer in source.layers for op in self.by_layer[layer])
        return self.system.largest(minus(ONE, self.reaches(op, source.until)) for op in operators)

    def _conversions(self) -> dict[Tensor, Linear]:
        """Whether some reader of a tensor has another width than its maker."""
        return {
            tensor: self.system.largest(
                minus(self.reaches(wider, level), self.reaches(narrower, level))
                for reader in graph.consumers[tensor]
                for wider, narrower in ((maker, reader), (reader, maker))
                for level in (16, 32)
            )
            for graph in self.search.recipe.model.graphs
            for tensor, maker in graph.producer.items()
            if tensor.is_float
        }

    def budget_rows(self, key: str) -> list[Linear]:
        """What a choice takes of a budget is the largest of these; for bytes, plus a constant."""
        if key == "max_wide_share":
            total = max(sum(op.macs for op in self.operators), 1)
            return [combined((op.macs / total, self.reaches(op, 16)) for op in self.operators)]
        if key == "max_bytes":
            stored = [(1, self.amount(op, partial(constant_bytes, op))) for op in self.operators]
            added = [(_CONVERSION_BYTES + len(t.name), x) for t, x in self.conversions.items()]
            return [combined([*stored, *added])]
        graph = self.search.recipe.model.main
        live, rows = Liveness(graph), []
        alive = {t: self._bytes(t, next(iter(graph.consumers[t]), None)) for t in graph.inputs}
        for step, op in enumerate(graph.operators):
            alive |= {tensor: self._bytes(tensor, op) for tensor in op.outputs}
            # A converted input is alive in both forms.
            copies = [(t.size, self.conversions[t]) for t in op.sources if t in self.conversions]
            rows.append(combined([*((1, size) for size in alive.values()), *copies]))
            alive = {t: size for t, size in alive.items() if live.alive(t, step + 1)}
        return rows

    def _bytes(self, tensor: Tensor, op: Operator | None) -> Linear:
        if op is None or not tensor.is_float:
            return {0: tensor.size * tensor.dtype.bits / 8}
        return self.amount(op, lambda precision: tensor.size * precision.dtype.bits / 8)

    def uniform(self, end: int) -> Array:
        """The variables with every layer at its lowest level (0) or its highest (-1)."""
        return self.system.completed(np.full(len(self.system.binary), -end))

    def layers(self, variables: Array) -> Layers:
        wanted = {
            layer: [p for p, step in options if value_of(step, variables) > 0.5][-1]
            for layer, options in self.options.items()
        }
        return self.search.choice(wanted)
