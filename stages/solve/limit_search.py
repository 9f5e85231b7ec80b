"""Finds the loosest limit on the noise under which the real model meets the goal."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

from pipeline.config.tuning import TUNING
from pipeline.engine.work import work_of
from pipeline.graph import Array
from pipeline.plan.recipe import Layers
from stages.solve.confirmation import misses_held_back
from stages.solve.linear import value_of
from stages.solve.noise_limits import NoiseLimits
from stages.solve.search import Search

_SURVEYED = (*TUNING.survey_steps, TUNING.last_step)
# This many programs are solved side by side, on any number of threads.
_AHEAD = 4


@dataclass
class LimitSearch:
    """Scores the program's choices at the steps of the noise limit. A higher step is stricter."""

    search: Search
    limits: NoiseLimits
    tried: list[Layers]
    """Every choice that was measured is added."""

    def cheapest(self, step: int) -> Array:
        """Solve a step. If that breaks the budget, take the most exact choice within it."""
        variables = self.limits.cheapest(step)
        return self.cheapest(TUNING.last_step) if variables is None else variables

    def layers(self, step: int) -> Layers:
        return self.limits.program.layers(self.cheapest(step))

    def measure(self, layers: Layers) -> None:
        if layers not in self.tried:
            self.tried.append(layers)
            self.search.step(layers)

    @cached_property
    def work(self) -> int:
        """The work to score one choice on the calibration samples."""
        search = self.search
        return work_of(search.recipe.model.operators, len(search.calibration.scorer.samples))

    def survey(self) -> None:
        self.limits.prepare([(step, 0) for step in _SURVEYED])
        for step in _SURVEYED:
            self.measure(self.layers(step))

    def passes(self, layers: Layers, *, deployed: bool = False) -> bool:
        if misses_held_back(self.search, layers):  # Those are few, and so go first.
            return False
        self.measure(layers)
        return self.search.meets(layers, deployed=deployed) and not self.search.over_budget(layers)

    def most_exact(self) -> Layers:
        """Return the scored choice with the least error within the budget."""
        self.survey()
        affordable = [layers for layers in self.tried if not self.search.over_budget(layers)]
        self.search.require_room((affordable or self.tried)[0])
        return min(affordable, key=lambda layers: self.search.calibration.score(layers).mae)

    def loosest_passing(self) -> Layers | None:
        surveys = self.work < TUNING.survey_work or not self.search.data.validation
        if surveys:
            self.survey()
        steps = (step for step in _SURVEYED if surveys or not self.limits.is_hopeless(step))
        high = next((x for x in steps if self.passes(self.layers(x))), None)
        if high is None:
            self.survey()  # The failure names the best that can be reached.
            return None
        low = max((step for step in _SURVEYED if step < high), default=high)
        while high - low > 1 and not self.cost_alike(low, high):
            middle = (low + high) // 2
            low, high = (low, middle) if self.passes(self.layers(middle)) else (middle, high)
        # Predicted times are too rough for the small savings that further trials find.
        chosen = self.layers(high) if self.search.costs.is_time else self.cheaper(high)
        # LiteRT's 16-bit kernels are slow, so only the candidates from here on run on them.
        stride = 1
        while not self.passes(chosen, deployed=True):
            if high == TUNING.last_step and chosen == self.layers(TUNING.last_step):
                self.measure(chosen)
                return None
            high, stride = min(high + stride, TUNING.last_step), 2 * stride
            chosen = self.layers(high)
        return chosen

    def cost_alike(self, low: int, high: int) -> bool:
        """Whether no step between two could save a time that a prediction can tell."""
        least, most = (value_of(self.limits.program.cost, self.cheapest(x)) for x in (low, high))
        return self.search.costs.is_time and most - least < TUNING.least_saving / 2 * most

    def cheaper(self, high: int) -> Layers:
        """Try choices under the passing step `high`: errors can cancel, which no sum predicts."""
        search, limits, program = self.search, self.limits, self.limits.program
        trials = min(int(TUNING.trial_work // self.work), TUNING.max_trials)
        looks = TUNING.max_trials
        if search.data.validation:
            trials = min(trials, int(TUNING.held_back_work // self.work))
            looks = TUNING.max_looks if trials >= TUNING.min_trials else 0
        best, least = self.cheapest(high), value_of(program.cost, self.cheapest(0))
        reach = TUNING.cheaper_steps
        steps = range(max(high - reach, 1), high)[:: 1 if trials > reach else -1]
        wanted = [pair[::-1] for pair in product(range(TUNING.max_trials), steps)][: 2 * trials]
        for at, (step, variant) in enumerate(wanted):
            if not trials or not looks:
                break
            limits.prepare(wanted[at : at + _AHEAD] if at % _AHEAD == 0 else ())
            other = limits.cheapest(step, variant)
            if other is None or (layers := program.layers(other)) in self.tried:
                continue
            extra, best_extra = (value_of(program.cost, x) - least for x in (other, best))
            if extra < TUNING.cheaper_share * best_extra:
                self.measure(layers)
                best = other if self.passes(layers) else best
                trials -= 1
                looks -= search.shortfall(search.calibration, layers) <= 0
        return program.layers(best)
