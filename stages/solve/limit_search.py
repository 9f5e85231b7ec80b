"""Finds the lowest rung of a ladder on which the real model meets the goal."""

from dataclasses import dataclass
from itertools import islice, product

from pipeline.engine.probe import work_of
from pipeline.graph import Array
from pipeline.plan.recipe import Layers
from stages.solve.linear import value_of
from stages.solve.noise_limits import LAST_STEP, NoiseLimits
from stages.solve.search import Search

# The rungs that every search measures: they span the front, and bracket the goal.
_LANDMARKS = (0, 6, 14, 26, 44, 72, LAST_STEP)
# Cheaper choices are tried this many rungs down, within this work (see Probe.work) and number.
_REACH, _WORK, _MOST_TRIALS = 14, 6e11, 64
# Each look at the held-back samples makes them a little less unseen, so a search that has them
# tries less. A choice that fails on the calibration samples takes no look. A handful of trials
# rarely finds anything, so a model that can afford no more has none.
_MOST_LOOKS, _FEWEST_TRIALS, _WORK_WITH_HELD_BACK = 12, 6, 6e10


@dataclass
class LimitSearch:
    search: Search
    limits: NoiseLimits
    tried: list[Layers]
    """Every choice that was measured is added."""

    def cheapest(self, step: int) -> Array:
        """One beyond the budget stands for the top one, which is the best within it."""
        found = self.limits.cheapest(step)
        return self.cheapest(LAST_STEP) if found is None else found

    def layers(self, step: int) -> Layers:
        return self.limits.program.layers(self.cheapest(step))

    def measure(self, layers: Layers) -> None:
        if layers not in self.tried:
            self.tried.append(layers)
            self.search.step(layers)

    def survey(self) -> None:
        for step in _LANDMARKS:
            self.measure(self.layers(step))

    def passes(self, layers: Layers, *, deployed: bool = False) -> bool:
        self.measure(layers)
        return self.search.meets(layers, deployed=deployed) and not self.search.over_budget(layers)

    def most_exact(self) -> Layers:
        """For a budget alone."""
        fitting = (layers for layers in self.tried if not self.search.over_budget(layers))
        return min(fitting, key=lambda layers: self.search.calibration.score(layers).mae)

    def loosest_passing(self) -> Layers | None:
        high = next((x for x in _LANDMARKS if self.passes(self.layers(x))), None)
        if high is None:
            return None
        low = max((step for step in _LANDMARKS if step < high), default=high)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.passes(self.layers(middle)) else (middle, high)
        found = self.cheaper(high)
        # LiteRT's 16-bit kernels are slow, so only the candidates from here on run on them.
        stride = 1
        while not self.passes(found, deployed=True):
            if high == LAST_STEP and found == self.layers(LAST_STEP):
                return None
            high, stride = min(high + stride, LAST_STEP), 2 * stride
            found = self.layers(high)
        return found

    def cheaper(self, high: int) -> Layers:
        """Looks under a passing rung: errors can cancel, which the program's sum cannot know."""
        search, limits, program = self.search, self.limits, self.limits.program
        work = work_of(search.recipe.model.operators, len(search.calibration.scorer.samples))
        trials, looks = min(int(_WORK // work), _MOST_TRIALS), _MOST_TRIALS
        if search.data.validation:
            trials = min(trials, int(_WORK_WITH_HELD_BACK // work))
            looks = _MOST_LOOKS if trials >= _FEWEST_TRIALS else 0
        best, least = self.cheapest(high), value_of(program.cost, limits.coarsest)
        steps = range(max(high - _REACH, 1), high)[:: 1 if trials > _REACH else -1]
        for variant, step in islice(product(range(_MOST_TRIALS), steps), 2 * trials):
            if not trials or not looks:
                break
            other = limits.cheapest(step, variant)
            if other is None or (layers := program.layers(other)) in self.tried:
                continue
            extra, best_extra = (value_of(program.cost, x) - least for x in (other, best))
            if extra < 0.95 * best_extra:
                best = other if self.passes(layers) else best
                trials -= 1
                looks -= search.shortfall(search.calibration, layers) <= 0
        return program.layers(best)
