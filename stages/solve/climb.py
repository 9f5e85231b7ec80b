"""Finds the lowest rung of a ladder on which the real model meets the goal."""

from dataclasses import dataclass
from itertools import islice, product

from pipeline.engine.probe import work_of
from pipeline.graph import Array
from pipeline.plan.recipe import Layers
from stages.solve.ladder import TOP, Ladder
from stages.solve.linear import value_of
from stages.solve.search import Search

# The rungs that every search measures: they span the front, and bracket the goal.
_LANDMARKS = (0, 6, 14, 26, 44, 72, TOP)
# Cheaper choices are tried this many rungs down, within this work (see Probe.work) and number.
_REACH, _WORK, _MOST_TRIALS = 14, 6e11, 64
# Each look at the held-back samples makes them a little less unseen.
_MOST_WITH_HELD_BACK = 3


@dataclass
class Climb:
    search: Search
    ladder: Ladder
    tried: list[Layers]
    """Every choice that was measured is added."""

    def rung(self, height: int) -> Array:
        """One beyond the budget stands for the top one, which is the best within it."""
        found = self.ladder.rung(height)
        return self.rung(TOP) if found is None else found

    def layers(self, height: int) -> Layers:
        return self.ladder.program.layers(self.rung(height))

    def measure(self, layers: Layers) -> None:
        if layers not in self.tried:
            self.tried.append(layers)
            self.search.step(layers)

    def survey(self) -> None:
        for height in _LANDMARKS:
            self.measure(self.layers(height))

    def passes(self, layers: Layers, *, rehearsal: bool = True) -> bool:
        self.measure(layers)
        return self.search.meets(layers, rehearsal=rehearsal) and not self.search.over_budget(
            layers
        )

    def most_exact(self) -> Layers:
        """For a budget alone."""
        fitting = (layers for layers in self.tried if not self.search.over_budget(layers))
        return min(fitting, key=lambda layers: self.search.bench.score(layers).mae)

    def lowest_passing(self) -> Layers | None:
        high = next((x for x in _LANDMARKS if self.passes(self.layers(x))), None)
        if high is None:
            return None
        low = max((height for height in _LANDMARKS if height < high), default=high)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.passes(self.layers(middle)) else (middle, high)
        found = self.cheaper(high)
        # LiteRT's 16-bit kernels are slow, so only the candidates from here on run on them.
        stride = 1
        while not self.passes(found, rehearsal=False):
            if high == TOP and found == self.layers(TOP):
                return None
            high, stride = min(high + stride, TOP), 2 * stride
            found = self.layers(high)
        return found

    def cheaper(self, high: int) -> Layers:
        """Looks under a passing rung: errors can cancel, which the program's sum cannot know."""
        search, ladder, program = self.search, self.ladder, self.ladder.program
        work = work_of(search.recipe.model.operators, len(search.bench.scorer.samples))
        most = _MOST_WITH_HELD_BACK if search.data.validation else _MOST_TRIALS
        trials, best = min(int(_WORK // work), most), self.rung(high)
        least = value_of(program.cost, ladder.lowest)
        heights = range(high - 1, max(high - 1 - _REACH, 0), -1)
        for variant, height in islice(product(range(_MOST_TRIALS), heights), 2 * trials):
            other = ladder.rung(height, variant)
            if other is None or not trials or (layers := program.layers(other)) in self.tried:
                continue
            if value_of(program.cost, other) - least < 0.95 * (
                value_of(program.cost, best) - least
            ):
                trials -= 1
                best = other if self.passes(layers) else best
        return program.layers(best)
