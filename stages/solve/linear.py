"""Linear expressions over variables from 0 to 1, and their minimization with HiGHS."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pipeline.config.tuning import TUNING
from pipeline.errors import UserError
from pipeline.graph import Array

Linear = dict[int, float]
"""Coefficients by variable. Variable 0 is the constant 1."""
ONE: Linear = {0: 1.0}
# The statuses with which HiGHS has answered. The last is that of its limit on nodes.
_ANSWERS = "kOptimal", "kInfeasible", "kUnboundedOrInfeasible", "kSolutionLimit"


def combined(terms: Iterable[tuple[float, Linear]]) -> Linear:
    total: Linear = defaultdict(float)
    for factor, linear in terms:
        for variable, coefficient in linear.items():
            total[variable] += factor * coefficient
    return {variable: float(value) for variable, value in total.items() if value}


def minus(first: Linear, second: Linear) -> Linear:
    return combined([(1, first), (-1, second)])


def value_of(linear: Linear, variables: Array) -> float:
    return float(variables[list(linear)] @ list(linear.values()))


def _scaled(linear: Linear) -> Linear:
    """HiGHS's tolerances are absolute, so the constant or the largest coefficient becomes 1."""
    size = abs(linear.get(0, 0)) or max(map(abs, linear.values()), default=1)
    return {variable: value / size for variable, value in linear.items()}


class System:
    """An integer program that grows one variable at a time."""

    def __init__(self) -> None:
        self.binary = [False]
        self.rows: list[Linear] = []
        """Each must be at most 0."""
        self._options: dict[int, list[Linear]] = {}

    def choice(self) -> Linear:
        self.binary.append(True)
        return {len(self.binary) - 1: 1.0}

    def largest(self, options: Iterable[Linear]) -> Linear:
        """Add a variable that, minimized, is the largest of 0 and some expressions up to 1."""
        distinct = {tuple(sorted(x.items())): x for x in options if max(x.values(), default=0) > 0}
        if not distinct or ONE in distinct.values():
            return ONE if distinct else {}
        self.binary.append(False)
        variable = len(self.binary) - 1
        self._options[variable] = list(distinct.values())
        self.rows += [minus(option, {variable: 1}) for option in distinct.values()]
        return {variable: 1.0}

    def completed(self, choices: Array) -> Array:
        """Compute all variables from the binary ones."""
        variables = np.where(self.binary, np.rint(choices), 0.0)
        variables[0] = 1
        for variable, options in self._options.items():
            variables[variable] = max(0, *(value_of(option, variables) for option in options))
        return variables

    def minimize(
        self, objective: Linear, limits: Sequence[tuple[Linear, float]], gap: float | None = None
    ) -> Array | None:
        """Return the best variables, or None if nothing keeps each expression under its limit."""
        import highspy

        count, highs = len(self.binary), highspy.Highs()  # type: ignore[no-untyped-call]
        near = {"mip_rel_gap": gap or TUNING.mip_gap, "mip_max_nodes": TUNING.mip_nodes}
        options = {"mip_rel_gap": 0.0} if sum(self.binary) <= TUNING.exact_variables else near
        for name, setting in {"output_flag": False, "threads": 1, **options}.items():
            highs.setOptionValue(name, setting)
        costs, weights = np.zeros(count), _scaled({i: x for i, x in objective.items() if i})
        costs[list(weights)] = list(weights.values())
        columns = np.arange(count, dtype=np.int32)
        highs.addCols(count, 1e4 * costs, columns == 0, np.ones(count), 0, [], [], [])
        highs.changeColsIntegrality(count, columns, np.array(self.binary, np.uint8))
        rows = [*self.rows, *(_scaled(minus(linear, {0: limit})) for linear, limit in limits)]
        starts = np.cumsum([0, *map(len, rows)], dtype=np.int32)
        variables = np.array([variable for row in rows for variable in row], np.int32)
        values = np.array([value for row in rows for value in row.values()])
        bounds = np.full(len(rows), -np.inf), np.zeros(len(rows))
        highs.addRows(len(rows), *bounds, len(values), starts[:-1], variables, values)
        # Most of a large program's relaxed optimum is whole already. The rest is a small program.
        if sum(self.binary) > TUNING.exact_variables:
            highs.setOptionValue("solve_relaxation", True)
            relaxed, bound = _solved(highs), highs.getObjectiveValue()
            highs.setOptionValue("solve_relaxation", False)
            if relaxed is None:
                return None
            whole = np.flatnonzero(self.binary & (np.abs(relaxed - np.rint(relaxed)) < 1e-6))
            highs.changeColsBounds(len(whole), whole, *[np.rint(relaxed[whole])] * 2)
            best, reached = _solved(highs), highs.getObjectiveValue()
            if best is not None and reached - bound <= near["mip_rel_gap"] * abs(reached):
                return self.completed(best)
            highs.changeColsBounds(len(whole), whole, np.zeros(len(whole)), np.ones(len(whole)))
        return None if (best := _solved(highs)) is None else self.completed(best)


def _solved(highs: Any) -> Array | None:
    # HiGHS fixes its thread count for each calling thread, and the caller may use it too.
    with ThreadPoolExecutor(1) as own:
        own.submit(highs.run).result()
    if (status := highs.getModelStatus()).name not in _ANSWERS:
        raise UserError(
            f"HiGHS could not choose the modes: {highs.modelStatusToString(status)}. "
            "solver=bisection does without it."
        )
    solution = highs.getSolution()
    feasible = solution.value_valid and "Infeasible" not in status.name
    return np.array(solution.col_value) if feasible else None
