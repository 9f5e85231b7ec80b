"""Finds the loosest limit on the noise under which the real model meets the goal."""

from dataclasses import dataclass
from itertools import islice, product

from pipeline.config.tuning import TUNING
from pipeline.engine.probe import work_of
from pipeline.graph import Array
from pipeline.plan.recipe import Layers
from stages.solve.linear import value_of
from stages.solve.noise_limits import NoiseLimits
from stages.solve.search import Search

_SURVEYED = (*TUNING.survey_steps, TUNING.last_step)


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

    def survey(self) -> None:
        for step in _SURVEYED:
            self.measure(self.layers(step))

    def passes(self, layers: Layers, *, deployed: bool = False) -> bool:
        self.measure(layers)
        return self.search.meets(layers, deployed=deployed) and not self.search.over_budget(layers)

    def most_exact(self) -> Layers:
        """Return the scored choice with the least error within the budget."""
        affordable = [layers for layers in self.tried if not self.search.over_budget(layers)]
        self.search.require_room((affordable or self.tried)[0])
        return min(affordable, key=lambda layers: self.search.calibration.score(layers).mae)

    def loosest_passing(self) -> Layers | None:
        high = next((x for x in _SURVEYED if self.passes(self.layers(x))), None)
        if high is None:
            return None
        low = max((step for step in _SURVEYED if step < high), default=high)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.passes(self.layers(middle)) else (middle, high)
        chosen = self.cheaper(high)
        # LiteRT's 16-bit kernels are slow, so only the candidates from here on run on them.
        stride = 1
        while not self.passes(chosen, deployed=True):
            if high == TUNING.last_step and chosen == self.layers(TUNING.last_step):
                return None
            high, stride = min(high + stride, TUNING.last_step), 2 * stride
            chosen = self.layers(high)
        return chosen

    def cheaper(self, high: int) -> Layers:
        """Try choices under the passing step `high`: errors can cancel, which no sum predicts."""
        search, limits, program = self.search, self.limits, self.limits.program
        work = work_of(search.recipe.model.operators, len(search.calibration.scorer.samples))
        trials, looks = min(int(TUNING.trial_work // work), TUNING.max_trials), TUNING.max_trials
        if search.data.validation:
            trials = min(trials, int(TUNING.held_back_work // work))
            looks = TUNING.max_looks if trials >= TUNING.min_trials else 0
        best, least = self.cheapest(high), value_of(program.cost, self.cheapest(0))
        reach = TUNING.cheaper_steps
        steps = range(max(high - reach, 1), high)[:: 1 if trials > reach else -1]
        for variant, step in islice(product(range(TUNING.max_trials), steps), 2 * trials):
            if not trials or not looks:
                break
            other = limits.cheapest(step, variant)
            if other is None or (layers := program.layers(other)) in self.tried:
                continue
            extra, best_extra = (value_of(program.cost, x) - least for x in (other, best))
            if extra < TUNING.cheaper_share * best_extra:
                best = other if self.passes(layers) else best
                trials -= 1
                looks -= search.shortfall(search.calibration, layers) <= 0
        return program.layers(best)
