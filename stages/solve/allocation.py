"""Spends a language model's bytes on the weights whose error matters most."""

from collections.abc import Mapping
from functools import cached_property

from pipeline.config.language import LANGUAGE
from pipeline.config.tuning import TUNING
from pipeline.graph import Array
from pipeline.graph.mode import Compute
from pipeline.language.options import Modes, Options
from stages.solve.linear import ONE, Linear, System, combined, minus, value_of


class Sizes:
    """The sizes of files: exact ones, and the weights' own bytes, which a program can add up."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.smallest: Modes = {key: modes[0] for key, modes in options.modes.items()}

    @cached_property
    def least(self) -> int:
        return self.options.file_size(self.smallest)

    def weights(self, modes: Modes) -> float:
        return sum(self.options.bytes(key, mode) for key, mode in modes.items())

    @property
    def rest(self) -> float:
        """What a file takes besides its weights."""
        return self.least - self.weights(self.smallest)

    def at_bits(self, bits: float) -> int:
        """The size of a file whose weights take this many bits each, or else the least."""
        count = sum(self.options.program.weights[key].size for key in self.smallest)
        return max(int(self.rest + count * bits / 8), self.least)


class Allocation:
    """An integer program with one mode for each weight. Their divergences are taken to add up."""

    def __init__(self, sizes: Sizes, divergences: Mapping[int, Array]) -> None:
        self.sizes, self.options, self.divergences = sizes, sizes.options, divergences
        self.system, self.choices = System(), dict[int, list[Linear]]()
        kl, size, slow = [], [], []
        for key, modes in self.options.modes.items():
            choices = self.choices[key] = [self.system.choice() for _ in modes]
            one = combined((1, choice) for choice in choices)
            self.system.rows += [minus(one, ONE), minus(ONE, one)]
            for mode, added, choice in zip(modes, divergences[key], choices, strict=True):
                kl.append((float(added), choice))
                size.append((self.options.bytes(key, mode), choice))
                slow += size[-1:] * (mode.compute is not Compute.dynamic)
        self.kl, self.size = combined(kl), combined(size)
        self.cost = combined([(1, self.size), (LANGUAGE.slow_price, combined(slow))])

    def predicted(self, modes: Modes) -> float:
        known = self.options.modes
        return sum(float(self.divergences[key][known[key].index(x)]) for key, x in modes.items())

    def most_exact(self, max_bytes: int | None) -> Modes:
        return self._best(self.kl or self.cost, [], max_bytes) or self.sizes.smallest

    def smallest_within(self, max_kl: float, max_bytes: int | None) -> Modes:
        """The smallest choice that is predicted to meet a goal, or else the most exact one."""
        return self._best(self.cost, [(self.kl, max_kl)], max_bytes) or self.most_exact(max_bytes)

    def _best(
        self, objective: Linear, limits: list[tuple[Linear, float]], max_bytes: int | None
    ) -> Modes | None:
        if max_bytes is None:
            return self._solved(objective, limits)
        # What a file takes besides its weights varies a little with their modes.
        room, fitting = max_bytes - self.sizes.rest, None
        for _ in range(TUNING.budget_tries):
            modes = self._solved(objective, [*limits, (self.size, room)])
            if modes is None or modes == fitting:
                break
            spare, own = max_bytes - self.options.file_size(modes), self.sizes.weights(modes)
            if spare < 0:
                room = own + TUNING.budget_backoff * spare
            elif fitting or limits or own + spare - room < LANGUAGE.unspent * max_bytes:
                return modes
            else:
                room, fitting = own + 0.9 * spare, modes
        return fitting

    def _solved(self, objective: Linear, limits: list[tuple[Linear, float]]) -> Modes | None:
        if (best := self.system.minimize(objective, limits, LANGUAGE.mip_gap)) is None:
            return None
        return {
            key: modes[[value_of(choice, best) for choice in self.choices[key]].index(1)]
            for key, modes in self.options.modes.items()
        }
