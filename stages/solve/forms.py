"""Trades error for cycles in ways that are no modes, where a compiler counts the cycles.

- A global AVERAGE_POOL_2D takes half the cycles of a MEAN in 8 bits. But it keeps its input's grid,
  which is coarse for an average. Both make the same tensor, so no weight changes with the form.
- A layer that uses each weight only a few times waits for the memory. The NPU reads weights
  compressed, so each bit that they do without shortens that wait.
"""

from dataclasses import replace

from pipeline.analysis.weights import sole_users
from pipeline.graph import DType, Mode, Operator, Options
from pipeline.graph.arithmetic import round_onto
from pipeline.graph.match import Matcher, matches, require
from pipeline.graph.ops import VALID
from pipeline.graph.tensor import stored
from pipeline.plan.groups import groups_of
from pipeline.plan.recipe import Layers
from pipeline.plan.weights import RoundedWeights, constant_bias
from pipeline.rewrite.fusion import global_pools_to_means
from stages.solve.goal import ErrorRatio
from stages.solve.search import Search

# A change must save this share of the model's cycles.
_LEAST_SAVING = 0.002
# An NPU averages over at most this many rows, and as many columns.
_LARGEST_POOL = 256
# A layer that uses each weight more often than this waits for its arithmetic instead.
_MOST_USES = 64
_DROPPED_BITS = 1, 2, 3
# The NPU reads about a weight a cycle, so this many layers at most are large enough to try.
_MOST_LAYERS = 20
# Wider layers take about this share of the cycles to make up for all the error that is to spare.
_CYCLES_FOR_ALL_SPARE = 0.1


def with_cheapest_forms(search: Search) -> Search:
    """The search with the forms that serve its goal most cheaply, before any mode is chosen."""
    if search.recipe.trained or isinstance(search.goal, ErrorRatio):
        return search
    if search.goal and search.meets(search.uniform(search.narrow)):
        return _without_extras(search)
    return _with_coarser_weights(_with_means(search))


def with_pools(search: Search, layers: Layers) -> Search:
    """The search with a pool for each MEAN that its goal can spare under a choice of modes."""
    if not search.goal or search.recipe.trained or isinstance(search.goal, ErrorRatio):
        return search
    steps = [search]
    for mean, pool in matches(search.recipe.model.main, _as_pool):
        model = steps[-1].recipe.model.replacing({mean: [pool]})
        tried = steps[-1].revised(f"pool {mean.layer}", model=model)
        saves = _saving(steps[-1], tried, layers) > _LEAST_SAVING
        if saves and not tried.over_budget(layers) and tried.meets(layers, deployed=False):
            steps.append(tried)
    # The target's runtime is slow, so it is asked last.
    return next(step for step in reversed(steps) if step is search or step.meets(layers))


def _saving(before: Search, after: Search, layers: Layers) -> float:
    return 1 - after.cycles(layers) / max(before.cycles(layers), 1)


def _without_extras(search: Search) -> Search:
    """Narrow the layers that refinement has widened, if the goal is met more cheaply so."""
    if not search.recipe.widened or search.narrow != search.recipe.scheme.default:
        return search
    lean = search.revised("no extras", widened=search.recipe.without_extras().widened)
    return lean if _saving(search, lean, {}) > _LEAST_SAVING and lean.meets({}) else search


def _with_means(search: Search) -> Search:
    recipe = search.recipe
    if (model := global_pools_to_means(recipe.model)) is recipe.model:
        return search
    # A range that was clipped for a pool is a compromise between its input and its output.
    made = {op.outputs[0] for op in set(model.operators) - set(recipe.model.operators)}
    groups = groups_of(recipe, recipe.scheme.default)
    tied = {t for group in groups if not made.isdisjoint(group.tensors) for t in group.tensors}
    clipped = {tensor: span for tensor, span in recipe.ranges.clipped.items() if tensor not in tied}
    changed = search.revised("means", model=model, ranges=replace(recipe.ranges, clipped=clipped))
    return search if changed.over_budget(search.uniform(search.narrow)) else changed


def _with_coarser_weights(search: Search) -> Search:
    """Drop bits from large weights, where that takes little of what the wide model has to spare."""
    wide = search.uniform(search.wide)
    if not search.goal or (spare := search.spare(wide)) <= 0:
        return search

    def gain(tried: Search) -> float:
        saving = _saving(search, tried, wide)
        if saving <= _LEAST_SAVING or tried.spare(wide) < spare / 2:
            return 0.0
        return saving - _CYCLES_FOR_ALL_SPARE * (search.spare(wide) - tried.spare(wide)) / spare

    own, free, least = (
        sole_users(search.recipe.model),
        search.free,
        search.cycles(wide) / _MOST_LAYERS,
    )
    for op, mode in search.recipe.plan(wide).modes.items():
        large = op in own and op.layer in free and op.weights.size > least
        if large and mode.weights is DType.int8 and op.macs <= _MOST_USES * op.weights.size:
            coarser = (_coarser(search, op, mode, bits) for bits in _DROPPED_BITS)
            ranked = sorted([search, *coarser], key=gain, reverse=True)
            search = next(x for x in ranked if x is search or x.meets(wide, deployed=False))
    return search


def _coarser(search: Search, op: Operator, mode: Mode, bits: int) -> Search:
    """Round an operator's weights to the nearest, with this many bits fewer than 8."""
    rounding, grid = search.recipe.rounding, search.recipe.nearest(op, mode.encoding).weights.grid
    assert grid is not None
    grid = replace(grid, scale=grid.scale * 2**bits)
    weights = stored(op.weights, round_onto(op.weights.values, grid), grid)
    changed = {**rounding.weights, (op, mode.encoding): RoundedWeights(weights, constant_bias(op))}
    return search.revised(f"{bits} {op.layer}", rounding=replace(rounding, weights=changed))


def _as_pool(_: Matcher, op: Operator) -> tuple[Operator, Operator]:
    require(op.code == "MEAN" and op.operands[1].is_constant and op.outputs[0].is_float)
    x, y = op.operands[0], op.outputs[0]
    require(len(x.shape) == len(y.shape) == 4 and {*op.operands[1].values.ravel() % 4} == {1, 2})
    require(max(x.shape[1:3]) <= _LARGEST_POOL)
    fields = {"filterHeight": x.shape[1], "filterWidth": x.shape[2], "strideH": 1, "strideW": 1}
    options = Options("Pool2DOptions", {"padding": VALID, **fields})
    return op, replace(op, code="AVERAGE_POOL_2D", inputs=(x,), options=options, version=1)
