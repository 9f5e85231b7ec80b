"""The choice of one mode for each layer, as an integer program.

A layer has a binary variable for each mode but its first, and at most one of them is set. Layers
that share a weight share their variables. Cost, noise and budgets are all linear in these.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product

import numpy as np

from pipeline.analysis.liveness import Liveness
from pipeline.config.tuning import TUNING
from pipeline.graph import Array, Mode, Operator, Tensor
from pipeline.plan.costs import stored_size
from pipeline.plan.fill import touches_float
from pipeline.plan.recipe import Layers
from stages.solve.linear import ONE, Linear, System, combined, minus, value_of
from stages.solve.noise_terms import NoiseTerm, is_worthwhile
from stages.solve.search import Search

# The bytes that a conversion adds to the file beside its name: a tensor and an operator.
_CONVERSION_BYTES = 160
_WIDTHS = 8, 16, 32


class Program:
    """The variables of a search, and its cost, noise and budgets as expressions over them."""

    def __init__(self, search: Search, modes: Sequence[Mode], terms: Sequence[NoiseTerm]) -> None:
        self.search, self.system, self.resolve = search, System(), cache(search.recipe.resolve)
        self.costs = costs = search.costs.within(search.recipe.model)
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
        converting = [(costs.conversion(*key), x) for key, x in self.conversions.items()]
        self.work = combined([*running, *converting, *self._table_savings()])
        """What the operators and conversions cost, which on LiteRT is their time."""
        self.cost = combined([(1, self.work), *self._size_cost()])
        present = [(term.noise, self._present(term)) for term in terms]
        parts = range(len(search.calibration.scorer.parts))
        self.noises = [combined((noise[part], x) for noise, x in present) for part in parts]

    def _options(self, layers: list[str], modes: list[Mode]) -> dict[Mode, Linear]:
        """Of the modes that give the same kernels, keep the one most like the default."""
        operators = [op for layer in layers for op in self.by_layer[layer]]
        default, distinct = self.search.recipe.scheme.default, {}

        def likeness(mode: Mode) -> tuple[bool, bool, float]:
            exact = any(self.resolve(op, mode) == mode for op in operators)
            return mode == default, exact, -math.dist(mode.bits, default.bits)

        for mode in sorted(modes, key=likeness):
            resolved = [(op, self.resolve(op, mode)) for op in operators]
            if len(modes) == 1 or all(is_worthwhile(self.search, op, mode) for op in operators):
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

    def _conversions(self) -> dict[tuple[Tensor, int], Linear]:
        """By tensor and width, whether a reader needs that width and the producer gives another.

        Widths that cost the same share one expression, under the first of them.
        """
        model, scheme = self.search.recipe.model, self.search.recipe.scheme
        ends = *model.main.inputs, *model.main.outputs
        types = zip(ends, (*scheme.input_types, *scheme.output_types), strict=True)
        # Counted work leaves out the model's inputs and outputs.
        fixed = dict(types) if self.costs.figure else {}
        options: dict[tuple[Tensor, int], list[Linear]] = defaultdict(list)
        for graph in model.graphs:
            for tensor in graph.activations:
                producer, io_type = graph.producer.get(tensor), fixed.get(tensor)
                if not tensor.is_float or not (producer or io_type):
                    continue
                first = {self.costs.conversion(tensor, bits): bits for bits in reversed(_WIDTHS)}
                for reader, bits in product((*graph.consumers[tensor], None), _WIDTHS):
                    outside = ONE if io_type and io_type.bits == bits else {}
                    needs = self.has_bits(reader, bits) if reader else outside
                    gives = self.has_bits(producer, bits) if producer else outside
                    options[tensor, first[self.costs.conversion(tensor, bits)]].append(
                        minus(needs, gives)
                    )
        return {key: self.system.largest(each) for key, each in options.items()}

    def _table_savings(self) -> Iterator[tuple[float, Linear]]:
        """Take a saving off for each float operator whose neighbours all have 8 bits."""
        for graph in self.search.recipe.model.graphs:
            for op in filter(touches_float, graph.operators):
                if self.has_bits(op, 32) == ONE and (saving := self.costs.table_saving(op)):
                    x, y = max(op.operands, key=lambda t: not t.is_constant), op.outputs[0]
                    if x in graph.producer and graph.sole_consumer(x) and y not in graph.outputs:
                        around = graph.producer[x], *graph.consumers[y]
                        wide = self.system.largest(minus(ONE, self.has_bits(o, 8)) for o in around)
                        yield saving, minus(wide, ONE)

    def _stored_bytes(self) -> Linear:
        weights = self.search.recipe.weights
        users = {weights.get(op, op): op for op in self.operators}.values()  # One for each buffer.
        return combined((1, self.amount(op, partial(stored_size, op))) for op in users)

    def _size_cost(self) -> list[tuple[float, Linear]]:
        """Put a price on the weights' bytes, since float arithmetic is as fast on any of them."""
        scheme, size = self.search.recipe.scheme, self._stored_bytes()
        if not scheme.target.for_speed:
            return []
        price = TUNING.int4_size_price if scheme.default.weights.bits == 4 else TUNING.size_price
        work, stored = (value_of(x, self.variables({})) for x in (self.work, size))
        return [(price * work / max(stored, 1), size)]

    def budget_rows(self, key: str) -> list[Linear]:
        """What a choice takes of a budget is the largest of these; for bytes, plus a constant."""
        if key == "max_wide_share":
            total = max(sum(op.macs for op in self.operators), 1)
            narrow = ((-op.macs / total, self.has_bits(op, 8)) for op in self.operators)
            return [combined([(sum(op.macs for op in self.operators) / total, ONE), *narrow])]
        if key == "max_bytes":
            added = [(_CONVERSION_BYTES + len(t.name), x) for (t, _), x in self.conversions.items()]
            return [combined([(1, self._stored_bytes()), *added])]
        if key == "min_speedup":
            return [combined([(1 / self.search.float_cost, self.work)])]
        if key == "max_activation_bytes":
            return self._live_bytes()
        # The target's runtime measures the others. The rows follow it from the narrowest choice.
        rows, least = [self.work] if key == "max_cycles" else self._live_bytes(), self.extreme(min)
        measured = self.search.spent(self.layers(least))[key]
        predicted = max(value_of(row, least) for row in rows)
        if key == "max_arena_bytes" or not predicted:
            return [combined([(1, row), (measured - predicted, ONE)]) for row in rows]
        return [combined([(measured / predicted, row)]) for row in rows]

    def _live_bytes(self) -> list[Linear]:
        """The bytes of the activations that are alive while each operator runs."""
        graph = self.search.recipe.model.main
        live, rows = Liveness(graph), []
        alive = {t: self._bytes(t, next(iter(graph.consumers[t]), None)) for t in graph.inputs}
        for step, op in enumerate(graph.operators):
            alive |= {tensor: self._bytes(tensor, op) for tensor in op.outputs}
            # A converted input is alive in both forms.
            keys = ((t, bits) for t in op.operands for bits in _WIDTHS)
            copies = [
                (key[0].size, self.conversions[key]) for key in keys if key in self.conversions
            ]
            rows.append(combined([*((1, size) for size in alive.values()), *copies]))
            alive = {t: size for t, size in alive.items() if live.alive(t, step + 1)}
        return rows

    def _bytes(self, tensor: Tensor, op: Operator | None) -> Linear:
        if op is None or not tensor.is_float:
            return {0: tensor.bytes}
        return self.amount(op, lambda mode: tensor.size * mode.activations.bits / 8)

    def extreme(self, pick: Callable[..., Mode]) -> Array:
        """The variables that give each layer its mode with the fewest bits (`min`) or the most."""
        options = self.options.items()
        return self.variables({name: pick(modes, key=lambda m: m.bits) for name, modes in options})

    def variables(self, layers: Layers) -> Array:
        """The variables of a choice. A layer that cannot have its mode gets its first one."""
        variables, default = np.zeros(len(self.system.binary)), self.search.recipe.scheme.default
        for layer, options in self.options.items():
            if 0 not in (chosen := options.get(layers.get(layer, default), ONE)):
                variables[list(chosen)] = 1
        return self.system.completed(variables)

    def layers(self, variables: Array) -> Layers:
        """The choice that the variables stand for."""
        wanted = {
            layer: next(mode for mode, x in options.items() if value_of(x, variables) > 0.5)
            for layer, options in self.options.items()
        }
        return self.search.choice(wanted)
