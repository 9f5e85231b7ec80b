"""Prepares a transformer for integers: a wide residual stream, and even channels at its layers.

    stream (16 bits) -> MUL 1/s -> 8-bit layer, its weights times s ... -> MUL t -> stream

A few channels of a transformer's activations are far larger than the rest, in a few tokens. The
stream, which takes no multiply-accumulates, holds them in 16 bits. Each MUL gives the channels of
an 8-bit tensor scales of their own, as in SmoothQuant (Xiao et al., 2022). They start as ones, and
equalization then chooses them.
"""

from dataclasses import replace

import numpy as np

from pipeline.analysis.weights import sole_users
from pipeline.config.tuning import TUNING
from pipeline.engine.extremes import HIGH, LOW, extremes
from pipeline.formats.samples import Samples
from pipeline.graph import FLOAT, Graph, Operator, Tensor, Trait, constant
from pipeline.graph.builder import Builder
from pipeline.plan.fill import touches_float
from pipeline.plan.recipe import Recipe
from pipeline.rewrite.base import rewritten
from pipeline.run.cache import Arrays
from pipeline.run.context import Run
from stages.refine.channels import Channels
from stages.refine.equalize import channels_of, equalize
from stages.refine.norms import Norm, norms_of, scaled
from stages.refine.scale_groups import SMOOTHING
from stages.refine.widening import square_step


def with_wide_streams(run: Run, samples: Samples, recipe: Recipe) -> Recipe:
    """Return the prepared recipe, or the same one if it is no transformer that may have 16 bits."""
    wide, graph = recipe.scheme.wide, recipe.model.main
    norms = [norm for norm in norms_of(graph) if _is_by_token(norm)]
    dense = (op for op in graph.operators if op.code == "FULLY_CONNECTED")
    feeding = [op for op in (graph.producer.get(x.data_input) for x in dense) if op]
    stream = _reached(graph, [norm.square for norm in norms])
    # Half of the activations are worth widening only for hardware that has no float.
    has_float = recipe.scheme.allow_float and 32 in recipe.scheme.levels
    if not wide or wide == FLOAT or has_float or stream.isdisjoint(feeding):
        return recipe
    # The activation functions between two layers have the most uneven channels of all.
    stream |= _reached(graph, [op for op in feeding if op.has(Trait.ELEMENTWISE)])
    limit = TUNING.scaled_square_step
    if uneven := [n for n in norms if square_step(recipe, n.square, n.reduction) > limit]:
        recipe = _with_scaled_norms(run, samples, recipe, uneven)
    if recipe.scheme.default.activations.bits > 8:
        return recipe
    operators = filter(touches_float, recipe.model.operators)
    narrow = {op.layer for op in operators if op.macs or recipe.resolve(op, wide) == FLOAT}
    widened = {op.layer: wide for op in graph.operators if op in stream and op.layer not in narrow}
    recipe = replace(recipe, widened={**recipe.widened, **widened})
    return equalize(*_with_smoothing(recipe, channels_of(run, samples, recipe, "stream channels")))


def _is_by_token(norm: Norm) -> bool:
    shape = norm.square.outputs[0].shape
    return [axis for axis in norm.axes if shape[axis] > 1] == [len(shape) - 1]


def _reached(graph: Graph, starts: list[Operator]) -> set[Operator]:
    """The operators that these reach without passing a product or a table."""
    reached = list(starts)
    stream = set(reached)
    for op in reached:
        for tensor in (t for t in (*op.operands, *op.outputs) if t.is_float and not t.is_constant):
            for other in filter(None, (graph.producer.get(tensor), *graph.consumers[tensor])):
                if other not in stream and not other.macs and not other.has_weights:
                    stream.add(other)
                    reached.append(other)
    return stream


def _with_scaled_norms(run: Run, samples: Samples, recipe: Recipe, norms: list[Norm]) -> Recipe:
    spans, bounds = dict(recipe.ranges.observed), dict[Tensor, float]()
    changes: dict[Operator, list[Operator]] = {op: [] for norm in norms for op in norm.chain}
    for norm in norms:
        operators, own = scaled(norm, spans)
        changes[norm.root] = [op.standing_for(*norm.chain) for op in operators]
        bounds |= own
    model = rewritten(recipe.model, lambda model: model.replacing(changes))
    added = [t for t in model.main.activations if t.is_float and t not in spans]

    def measure() -> Arrays:
        records = extremes(model, samples)
        ends = [(np.nanmin(records[t][:, LOW]), np.nanmax(records[t][:, HIGH])) for t in added]
        return {"ends": np.array(ends)}

    for tensor, (low, high) in zip(added, run.memo(measure, "norms")["ends"].tolist(), strict=True):
        spans[tensor] = low, min(high, bounds.get(tensor, high))
    return replace(recipe, model=model, ranges=replace(recipe.ranges, observed=spans))


def _with_smoothing(recipe: Recipe, channels: Channels) -> tuple[Recipe, Channels]:
    """Put a MUL by ones where an 8-bit layer meets a wide one, if the channels are uneven."""
    graph, spans, own = recipe.model.main, dict(recipe.ranges.observed), sole_users(recipe.model)
    rewired: dict[Operator, dict[Tensor, Tensor]] = {}
    added: dict[Operator, list[Operator]] = {}
    for tensor, maker in graph.producer.items():
        readers = graph.consumers[tensor]
        if maker in own and readers and all(op.layer in recipe.widened for op in readers):
            layer = readers[0].layer
        elif maker.layer in recipe.widened and (readers := [op for op in readers if op in own]):
            layer = maker.layer
        else:
            continue
        if tensor not in channels.usual or tensor in graph.outputs:
            continue
        sizes = channels.sides(tensor).sum(0)
        if np.median(sizes) < TUNING.crowded_share * sizes.max():
            b, ones = Builder(layer), constant(SMOOTHING, np.ones(tensor.shape[-1]))
            copy = b.map("MUL", tensor, ones, into=tensor.like(f"{tensor.name}/smoothed"))
            added[maker] = [*added.get(maker, ()), *b.operators]
            for op in readers:
                rewired.setdefault(op, {})[tensor] = copy
            for table in (channels.extremes, channels.usual):
                table[copy] = table[tensor]
            spans[copy] = spans[tensor]
    changes = {
        op: [op.rewired(rewired.get(op, {})), *added.get(op, ())] for op in (*rewired, *added)
    }
    model = rewritten(recipe.model, lambda model: model.replacing(changes))
    return replace(recipe, model=model, ranges=replace(recipe.ranges, observed=spans)), channels
