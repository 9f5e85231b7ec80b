"""The base of all solvers, and the one that does not search."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from hydra.utils import get_method

from pipeline.config import Side, SolverConfig
from pipeline.config.tuning import TUNING
from pipeline.engine.score import Metric
from pipeline.errors import UserError
from pipeline.formats.samples import Data
from pipeline.graph import Array, Model
from pipeline.plan.budget import Budget
from pipeline.plan.cost_table import costs_for, read_rows
from pipeline.plan.costs import Costs
from pipeline.plan.cycles import Cycles, counts_cycles
from pipeline.plan.recipe import Layers, Recipe
from pipeline.plan.scheme import allowed_levels
from pipeline.plan.solution import ErrorLimit
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target
from stages.solve.confirmation import is_hard_draw
from stages.solve.ends import with_needed_ends
from stages.solve.failure import out_of_reach
from stages.solve.fewest_cycles import all_wide_is_cheaper
from stages.solve.forms import with_cheapest_forms, with_pools
from stages.solve.goal import ErrorRatio, Goal, expected_sqnr_db, goal_of
from stages.solve.hooks import DumpingHook, Hook, ProgressHook
from stages.solve.search import Search


def _checked(name: str, metric: Metric) -> Metric:
    def checked(outputs: list[Array], label: Array | None) -> float:
        try:
            # Copies, as the float outputs are kept.
            value = float(np.asarray(metric([x.copy() for x in outputs], label)).item())
        except Exception as error:
            raise UserError(
                f"solver.metric={name} failed ({type(error).__name__}: {error}). It gets a list of "
                "one sample's outputs and its label or None, and must return one number."
            ) from error
        if not math.isfinite(value):
            raise UserError(f"solver.metric={name} returned {value}. It must be finite.")
        return value

    return checked


@dataclass
class Solver(SolverConfig, Stage):
    """A solver is a subclass with a `solve` method."""

    takes_sides: ClassVar[bool] = False
    checks = ("target",)
    needs = ("source", "model", "recipe", "data")
    makes = ("solution",)
    borrows = (
        "model.path",
        "dump.intermediate_models",
        "dump.min_sqnr_db",
        "quantize.input_type",
        "quantize.output_type",
    )
    unkeyed = ("visq_file", "cost_table", *borrows)

    def solve(self, search: Search) -> Layers:
        """Return the mode of each layer that leaves the default."""
        raise NotImplementedError

    def default_goal(self) -> Goal | None:
        return None

    def hooks(self, run: Run, recipe: Recipe, closing: ExitStack) -> list[Hook]:
        path, models = self.borrowed["model.path"], self.borrowed["dump.intermediate_models"]
        dumping = DumpingHook(run, recipe.scheme, path, models=models)
        return [dumping, ProgressHook(closing)]

    def check(self, target: Target) -> None:
        goal_of(self)
        Budget.of(self).check(target)
        allowed_levels(self.levels, target)
        self.task_metric()
        if self.cost_table:
            read_rows(Path(self.cost_table).expanduser())

    def costs(self, run: Run, recipe: Recipe) -> Costs:
        path = Path(self.cost_table).expanduser() if self.cost_table else None
        target = recipe.scheme.target
        compiled = counts_cycles(target) and not path
        costs = Cycles(recipe) if compiled else costs_for(path, recipe.model, target)
        if path:
            run.reads("solver.cost_table", path)
        elif self.min_speedup and not costs.is_time:
            raise UserError(
                "solver.min_speedup needs times. They are known for target=litert where float "
                "operators are allowed; otherwise give yours in solver.cost_table."
            )
        return costs

    def task_metric(self) -> Metric | None:
        try:
            return _checked(self.metric, get_method(self.metric)) if self.metric else None
        except (ImportError, ValueError) as error:
            raise UserError(f"solver.metric: {error}") from error

    def run(self, run: Run, source: Model, model: Model, recipe: Recipe, data: Data) -> Artifacts:
        if (self.side is not Side.auto or self.visq_file) and not self.takes_sides:
            run.note("solver.side and solver.visq_file have an effect only under solver=bisection.")
        budget = Budget.of(self)
        costs = self.costs(run, recipe)
        goal = goal_of(self) or (None if budget else self.default_goal())
        if goal and data.distinct is not None and data.distinct < TUNING.fewest_samples:
            raise UserError(
                f"{goal} cannot be confirmed on {data.distinct} different sample(s). It needs "
                f"{TUNING.fewest_samples}, and about 100 are best. Add samples, or use solver=none "
                "without a goal, whose result is not confirmed."
            )
        runtime = recipe.scheme.target.runtime
        if budget and budget.broken(budget.spent(recipe.build({}), runtime)):
            # The user's budget comes before the operators that refinement or the target widen.
            recipe = recipe.without_extras()
        with ExitStack() as closing:
            search = Search(
                run,
                model,
                recipe,
                data,
                floor=self.borrowed["dump.min_sqnr_db"],
                costs=costs,
                source=source,
                goal=goal,
                budget=budget,
                metric=self.task_metric(),
                hooks=self.hooks(run, recipe, closing),
            )
            search.record |= {"name": type(self).__name__, "goal": goal and str(goal)}
            search, layers = self._solved(search)
            error = search.calibration.score(layers).mae if search.began else math.nan
            for hook in search.hooks:
                hook.end_solver(recipe.layers(layers), error)
        if not math.isnan(error):
            search.record["calibration_mae"] = error
            if data.distinct and data.validation:
                scores = [side.score(layers) for side in (search.calibration, search.held_back)]
                search.record["expected_sqnr_db"] = expected_sqnr_db(scores, data)
        if self.min_speedup:  # The other budgets are confirmed on the written file.
            search.require_room(layers)
        return {"solution": replace(search.solution(layers), limit=self.limit(search, layers))}

    def _solved(self, search: Search) -> tuple[Search, Layers]:
        """Solve, and settle around that what the target leaves open besides the modes."""
        if not self.searches:
            return search, self.solve(search)
        inputs, outputs = (not self.borrowed[f"quantize.{x}_type"] for x in ("input", "output"))
        search = with_needed_ends(search, inputs=inputs, outputs=outputs)
        if not isinstance(search.costs, Cycles):
            return search, self.solve(search)
        layers = self.solve(revised := with_cheapest_forms(search))
        revised = with_pools(revised, layers)
        if revised is search or not all_wide_is_cheaper(search, revised.cycles(layers)):
            return revised, layers
        search.follow(revised)
        return search, search.uniform(search.wide)

    def limit(self, search: Search, layers: Layers) -> ErrorLimit | None:
        """The bound to which `dump` holds the written model. A user's metric is checked here."""
        goal = search.goal
        if goal is None or (isinstance(goal, ErrorRatio) and not self.searches):
            return None
        if search.data.scoring is None:
            raise UserError(f"{goal} cannot be confirmed without samples. Set data.path.")
        if self.searches and is_hard_draw(search) and search.meets(layers):
            search.run.note(
                f"{goal} is met over all the samples. The held-back ones are a hard draw, on which "
                "even the widest model misses it."
            )
            return None
        if not self.metric:
            return goal.limit(search.deployed)
        if not goal.met(search.deployed.score(layers), search.deployed):
            raise out_of_reach(search, layers, search.deployed)
        return None


@dataclass
class NoSolver(Solver):
    """Every layer has the default mode, or the one that the user gave it."""

    def solve(self, search: Search) -> Layers:
        if self.qerror_ratio is not None:  # No error, as one sweep may cover several solvers.
            search.run.note("solver=none does not search, so solver.qerror_ratio has no effect.")
        return {}
