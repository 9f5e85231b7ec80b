"""The choice of precisions as an integer program.

Each free layer has one binary variable for each level above the lowest: it is at least there.
Noise, conversions and budgets are all linear in those.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from pipeline.graph import Array, Operator, Tensor
from pipeline.graph.liveness import Liveness
from pipeline.plan.fill import touches_float
from pipeline.plan.levels import level_of
from pipeline.plan.recipe import Layers
from pipeline.targets import FLOAT, Precision
from stages.solve.costs import Costs, constant_bytes
from stages.solve.search import Search
from stages.solve.sources import Source

Linear = dict[int, float]
"""Coefficients by variable. Variable 0 is the constant 1."""
ONE: Linear = {0: 1.0}
# Large programs stop this close to the optimum, far inside the error of the measurements.
_GAP, _EXACT_UP_TO, _MOST_NODES = 0.03, 40, 100
# What a conversion adds to the file: a tensor with its name and grid, and an operator.
_CONVERSION_BYTES = 160


def _sum(*terms: tuple[float, Linear]) -> Linear:
    total: Linear = defaultdict(float)
    for factor, linear in terms:
        for variable, coefficient in linear.items():
            total[variable] += factor * coefficient
    return {variable: value for variable, value in total.items() if value}


@dataclass
class _Columns:
    integer: list[bool] = field(default_factory=lambda: [False])
    rows: list[Linear] = field(default_factory=list)
    """Each must be at most 0."""

    def new(self, *, integer: bool = False) -> Linear:
        self.integer.append(integer)
        return {len(self.integer) - 1: 1.0}

    def largest(self, options: Sequence[Linear]) -> Linear:
        """A value from 0 to 1 that is at least each option, and equal to one when minimized."""
        distinct = list({tuple(sorted(x.items())): x for x in options if x and x != {0: -1}}.values())
        if ONE in distinct or not distinct:
            return ONE if distinct else {}
        if len(distinct) == 1 and sum(min(v, 0) for i, v in distinct[0].items() if i) + distinct[0].get(0, 0) >= 0:
            return distinct[0]
        variable = self.new()
        self.rows += [_sum((1, option), (-1, variable)) for option in distinct]
        return variable


class Program:
    def __init__(
        self, search: Search, levels: Sequence[int], sources: Sequence[Source], costs: Costs
    ) -> None:
        self.search, self.columns, self.levels = search, _Columns(), list(levels)
        self.operators = [op for op in search.recipe.model.operators if touches_float(op)]
        self.by_layer: dict[str, list[Operator]] = defaultdict(list)
        for op in self.operators:
            self.by_layer[op.layer].append(op)
        allowed = {level: search.allowed(search.levels[level]) for level in levels}
        self.options: dict[str, list[tuple[Precision, Linear]]] = {}
        """By layer, each precision that it may have, and whether it is at least there."""
        settled = search.recipe.layers(search.uniform(search.narrow))
        for layer, operators in self.by_layer.items():
            wanted = [search.levels[level] for level in levels if layer in allowed[level]]
            wanted = wanted or [settled.get(layer, search.recipe.scheme.default)]
            # Of the levels that come to the same, the one nearest the default says it best.
            distinct = {self.effect(operators, p): p for p in sorted(wanted, key=self.distance, reverse=True)}
            first, *rest = (p for p in wanted if p in distinct.values())
            steps = [ONE, *(self.columns.new(integer=True) for _ in rest)]
            self.columns.rows += [_sum((1, b), (-1, a)) for a, b in pairwise(steps[1:])]
            self.options[layer] = list(zip((first, *rest), steps, strict=True))
        self.conversions = self._conversions()
        self.cost = _sum(
            *((1, self.total(op, lambda p, op=op: costs.operator(op, p))) for op in self.operators),
            *((costs.conversion(tensor), x) for tensor, x in self.conversions.items()),
        )
        stays = [self._stays(source) for source in sources]
        parts = len(search.bench.scorer.parts)
        self.noises = [
            _sum(*((s.noise[part], x) for s, x in zip(sources, stays, strict=True)))
            for part in range(parts)
        ]

    def effect(self, operators: list[Operator], wanted: Precision) -> tuple[object, ...]:
        found = (self.search.recipe.nearest(op, wanted) for op in operators)
        return tuple(p if op.macs else p.dtype for op, p in zip(operators, found, strict=True))

    def distance(self, precision: Precision) -> int:
        return abs(level_of(precision) - level_of(self.search.recipe.scheme.default))

    def total(self, op: Operator, amount: "Callable[[Precision], float]") -> Linear:
        """An amount that depends on the precision in which an operator runs."""
        options = self.options[op.layer]
        values = [0.0, *(amount(self.search.recipe.nearest(op, p)) for p, _ in options)]
        return _sum(*zip(np.diff(values).tolist(), (x for _, x in options), strict=True))

    def reaches(self, op: Operator, level: int) -> Linear:
        return self.total(op, lambda precision: level_of(precision) >= level)

    def _stays(self, source: Source) -> Linear:
        operators = (op for layer in source.layers for op in self.by_layer[layer])
        return self.columns.largest([_sum((1, ONE), (-1, self.reaches(op, source.until))) for op in operators])

    def _conversions(self) -> dict[Tensor, Linear]:
        """Whether some reader of a tensor has another width than its maker."""
        found = {}
        for graph in self.search.recipe.model.graphs:
            for tensor, maker in graph.producer.items():
                gaps = [
                    _sum((sign, self.reaches(maker, level)), (-sign, self.reaches(reader, level)))
                    for reader in (graph.consumers[tensor] if tensor.is_float else ())
                    for level in (16, 32)
                    for sign in (1, -1)
                ]
                found[tensor] = self.columns.largest(gaps)
        return found

    def budget_rows(self, key: str) -> list[Linear]:
        """What a choice takes of a budget: the largest of these, up to a constant."""
        if key == "max_wide_share":
            total = max(sum(op.macs for op in self.operators), 1)
            return [_sum(*((op.macs / total, self.reaches(op, 16)) for op in self.operators))]
        if key == "max_bytes":
            stored = (self.total(op, lambda p, op=op: constant_bytes(op, p)) for op in self.operators)
            added = ((_CONVERSION_BYTES + len(t.name), x) for t, x in self.conversions.items())
            return [_sum(*((1, x) for x in stored), *added)]
        graph = self.search.recipe.model.main
        live, rows = Liveness(graph), []
        alive: dict[Tensor, None] = dict.fromkeys(graph.inputs)
        for step, op in enumerate(graph.operators):
            alive |= dict.fromkeys(op.outputs)
            held = [(t.size, self._width(t, graph.producer.get(t) or op)) for t in alive]
            rows.append(_sum(*held))
            # While a tensor is converted, both of its forms are alive.
            rows += [_sum(*held, (t.size, self.conversions[t])) for t in op.sources if self.conversions.get(t)]
            alive = {t: None for t in alive if live.alive(t, step + 1)}
        return rows

    def _width(self, tensor: Tensor, op: Operator) -> Linear:
        if not tensor.is_float or op.layer not in self.options:
            return {0: tensor.dtype.bits / 8}
        return self.total(op, lambda precision: precision.dtype.bits / 8)

    def solve(self, objective: Linear, limits: Sequence[tuple[Linear, float]]) -> Array | None:
        """The variables at the least objective under the limits, or None if nothing fits."""
        import highspy

        count = len(self.columns.integer)
        rows = [*self.columns.rows, *(_scaled(_sum((1, x), (-limit, ONE))) for x, limit in limits)]
        highs = highspy.Highs()
        exact = sum(self.columns.integer) <= _EXACT_UP_TO
        options = {"output_flag": False, "threads": 1, "mip_rel_gap": 0 if exact else _GAP}
        options |= {"mip_abs_gap": 0, "mip_max_nodes": 10**5 if exact else _MOST_NODES}
        for name, value in options.items():
            highs.setOptionValue(name, value)
        highs.addVars(count, np.eye(1, count)[0], np.ones(count))
        weights = _scaled({variable: value for variable, value in objective.items() if variable})
        highs.changeColsCost(len(weights), np.array([*weights], np.int32), 1e4 * np.array([*weights.values()]))
        highs.changeColsIntegrality(count, np.arange(count, dtype=np.int32), np.array(self.columns.integer, np.uint8))
        starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        variables = np.array([variable for row in rows for variable in row], np.int32)
        values = np.array([value for row in rows for value in row.values()])
        highs.addRows(len(rows), np.full(len(rows), -np.inf), np.zeros(len(rows)), len(values), starts[:-1], variables, values)
        highs.run()
        solution = highs.getSolution()
        return np.array(solution.col_value) if solution.value_valid else None

    def layers(self, variables: Array) -> Layers:
        wanted = {
            layer: [p for p, step in options if value_of(step, variables) > 0.5][-1]
            for layer, options in self.options.items()
        }
        return self.search.choice(wanted)


def value_of(linear: Mapping[int, float], variables: Array) -> float:
    return float(sum(coefficient * variables[i] for i, coefficient in linear.items()))


def _scaled(linear: Linear) -> Linear:
    """With a constant, or else a largest coefficient, of size 1: the solver's tolerances are absolute."""
    size = abs(linear.get(0, 0)) or max(map(abs, linear.values()), default=1)
    return {variable: value / size for variable, value in linear.items()}
