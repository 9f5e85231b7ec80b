"""The choice of one mode for each layer, as an integer program.

A layer has a binary variable for each mode but its first, and at most one of them is set. Layers
that share a weight share their variables. Cost, noise and budgets are all linear in these.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from pipeline.analysis.liveness import Liveness
from pipeline.graph import Array, Mode, Operator, Tensor
from pipeline.plan.fill import touches_float
from pipeline.plan.recipe import Layers
from stages.solve.costs import Costs, stored_size
from stages.solve.linear import ONE, Linear, System, combined, minus, value_of
from stages.solve.noise_terms import NoiseTerm
from stages.solve.search import Search

# The bytes that a conversion adds to the file beside its name: a tensor and an operator.
_CONVERSION_BYTES = 160


class Program:
    """The variables of a search, and its cost, noise and budgets as expressions over them."""

    def __init__(
        self, search: Search, modes: Sequence[Mode], terms: Sequence[NoiseTerm], costs: Costs
    ) -> None:
        self.search, self.system, self.resolve = search, System(), cache(search.recipe.resolve)
        self.solve, self.has_bits = self.system.minimize, cache(self._has_bits)
        self.operators = [op for op in search.recipe.model.operators if touches_float(op)]
        self.by_layer: dict[str, list[Operator]] = defaultdict(list)
        for op in self.operators:
            self.by_layer[op.layer].append(op)
        self.options: dict[str, dict[Mode, Linear]] = {}
        """By layer, each mode that it may get, with an expression that is 1 if it does."""
        settled, default = search.recipe.layers({}), search.recipe.scheme.default
        groups = {layer: group for group in search.sharing for layer in group}
        for layer in self.by_layer:
            if layer not in self.options:
                group = groups.get(layer, [layer])
                allowed = [mode for mode in modes if search.allowed(mode).issuperset(group)]
                options = self._options(group, allowed or [settled.get(layer, default)])
                self.options |= dict.fromkeys(group, options)
        self.conversions = self._conversions()
        running = [(1.0, self.amount(op, partial(costs.operator, op))) for op in self.operators]
        converting = [(costs.conversion(tensor), x) for tensor, x in self.conversions.items()]
        self.cost = combined([*running, *converting])
        present = [(term.noise, self._present(term)) for term in terms]
        parts = range(len(search.calibration.scorer.parts))
        self.noises = [combined((noise[part], x) for noise, x in present) for part in parts]

    def _options(self, layers: list[str], modes: list[Mode]) -> dict[Mode, Linear]:
        """Of the modes that give the same kernels, keep the one most like the default."""
        operators = [op for layer in layers for op in self.by_layer[layer]]
        default, distinct = self.search.recipe.scheme.default, {}
        for mode in sorted(modes, key=lambda mode: -math.dist(mode.bits, default.bits)):
            resolved = [(op, self.resolve(op, mode)) for op in operators]
            distinct[tuple(x if op.has_weights else x.activations for op, x in resolved)] = mode
        first, *others = (mode for mode in modes if mode in distinct.values())
        chosen = {mode: self.system.choice() for mode in others}
        rest = combined([(1, ONE), *((-1, x) for x in chosen.values())])
        self.system.rows += [minus({}, rest)] if len(others) > 1 else []
        return {first: rest, **chosen}

    def amount(self, op: Operator, of: Callable[[Mode], float]) -> Linear:
        """An expression for something that depends on the mode in which an operator runs."""
        return combined((of(self.resolve(op, m)), x) for m, x in self.options[op.layer].items())

    def _has_bits(self, op: Operator, bits: int) -> Linear:
        return self.amount(op, lambda mode: mode.activations.bits == bits)

    def _present(self, term: NoiseTerm) -> Linear:
        operators = (op for layer in term.layers for op in self.by_layer[layer])
        return self.system.largest(
            self.amount(op, lambda m: str(m) in term.modes) for op in operators
        )

    def _conversions(self) -> dict[Tensor, Linear]:
        """By tensor, whether some reader has activations of another width than its producer."""
        return {
            tensor: self.system.largest(
                minus(self.has_bits(one, bits), self.has_bits(other, bits))
                for reader in graph.consumers[tensor]
                for one, other in ((producer, reader), (reader, producer))
                for bits in (16, 32)
            )
            for graph in self.search.recipe.model.graphs
            for tensor, producer in graph.producer.items()
            if tensor.is_float
        }

    def budget_rows(self, key: str) -> list[Linear]:
        """What a choice takes of a budget is the largest of these; for bytes, plus a constant."""
        if key == "max_wide_share":
            total = max(sum(op.macs for op in self.operators), 1)
            narrow = ((-op.macs / total, self.has_bits(op, 8)) for op in self.operators)
            return [combined([(sum(op.macs for op in self.operators) / total, ONE), *narrow])]
        if key == "max_bytes":
            weights = self.search.recipe.weights
            users = {weights.get(op, op): op for op in self.operators}.values()  # One for a buffer.
            stored = [(1, self.amount(op, partial(stored_size, op))) for op in users]
            added = [(_CONVERSION_BYTES + len(t.name), x) for t, x in self.conversions.items()]
            return [combined([*stored, *added])]
        graph = self.search.recipe.model.main
        live, rows = Liveness(graph), []
        alive = {t: self._bytes(t, next(iter(graph.consumers[t]), None)) for t in graph.inputs}
        for step, op in enumerate(graph.operators):
            alive |= {tensor: self._bytes(tensor, op) for tensor in op.outputs}
            # A converted input is alive in both forms.
            copies = [(t.size, self.conversions[t]) for t in op.operands if t in self.conversions]
            rows.append(combined([*((1, size) for size in alive.values()), *copies]))
            alive = {t: size for t, size in alive.items() if live.alive(t, step + 1)}
        return rows

    def _bytes(self, tensor: Tensor, op: Operator | None) -> Linear:
        if op is None or not tensor.is_float:
            return {0: tensor.bytes}
        return self.amount(op, lambda mode: tensor.size * mode.activations.bits / 8)

    def extreme(self, pick: Callable[..., Mode]) -> Array:
        """The variables that give each layer its mode with the fewest bits (`min`) or the most."""
        variables = np.zeros(len(self.system.binary))
        for options in self.options.values():
            if 0 not in (chosen := options[pick(options, key=lambda mode: mode.bits)]):
                variables[list(chosen)] = 1
        return self.system.completed(variables)

    def layers(self, variables: Array) -> Layers:
        """The choice that the variables stand for."""
        wanted = {
            layer: next(mode for mode, x in options.items() if value_of(x, variables) > 0.5)
            for layer, options in self.options.items()
        }
        return self.search.choice(wanted)
