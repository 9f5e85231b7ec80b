"""Runs a few elementwise operators in 16 bits or in float, where 8 bits lose most.

After the last weights: at 8 bits a probability under 1/512 becomes 0, which is most of the error on
confident samples, and a CONCATENATION forces the coarsest grid on all its parts.

In a variance: squaring doubles the bits that a range needs, so nearly every square becomes 0.
"""

from contextlib import suppress
from dataclasses import replace

from pipeline.config.tuning import TUNING
from pipeline.graph import FLOAT, DType, Graph, Operator, Tensor
from pipeline.graph.match import Matcher, Mismatch, matches, require
from pipeline.plan.ranges import HEADROOM
from pipeline.plan.recipe import Recipe
from stages.refine.norms import is_square

_TAILS = ("SOFTMAX", "LOGISTIC", "CONCATENATION")
_AFTER_SQUARES = ("MEAN", "SUM", "ADD", "RSQRT", "SQRT")


def after_the_last_macs(graph: Graph) -> set[Tensor]:
    """The activations from which no path leads to a multiply-accumulate."""
    late = set(graph.activations)
    for op in reversed(graph.operators):
        if op.macs or not late.issuperset(op.outputs):
            late.difference_update(op.operands)
    return late


def with_wide_outputs(recipe: Recipe) -> Recipe:
    graph = recipe.model.main
    io_types = zip(graph.outputs, recipe.scheme.output_types, strict=True)
    if any(tensor.is_float and dtype.bits == 8 for tensor, dtype in io_types):
        return recipe
    last, tails = after_the_last_macs(graph), []
    made: set[Tensor] = set()
    for op in graph.operators:
        if (op.code in _TAILS and last.issuperset(op.outputs)) or not made.isdisjoint(op.operands):
            tails.append(op)
            made.update(op.outputs)
    return _widened(recipe, tails, floats=False)


def with_wide_pools(recipe: Recipe) -> Recipe:
    """Widen the global average pools, where they must keep their input's far coarser grid."""
    scheme = recipe.scheme
    if not (scheme.target.widens_pools and scheme.float_as_last_resort):
        return recipe
    pools = (op for op in recipe.model.main.operators if op.code == "AVERAGE_POOL_2D")
    pools = (op for op in pools if op.outputs[0].shape[1:3] == (1, 1))
    added = {op.layer: scheme.wide or FLOAT for op in pools}
    narrow = scheme.default.activations.bits == 8
    return replace(recipe, widened={**recipe.widened, **added}) if added and narrow else recipe


def _variance(match: Matcher, square: Operator) -> list[Operator]:
    """Match a square, and then the operators that reduce it and take the root."""
    require(is_square(square))
    chain = [square]
    with suppress(Mismatch):
        while reader := match.sole_reader(chain[-1].outputs[0], *_AFTER_SQUARES):
            require(reader.outputs[0].size < square.outputs[0].size)
            chain.append(reader)
    require(len(chain) > 1)
    return chain


def with_wide_variances(recipe: Recipe) -> Recipe:
    chains = list(matches(recipe.model.main, _variance))
    floats = recipe.scheme.allow_float and 32 in recipe.scheme.levels
    wide = _widened(recipe, [op for chain in chains for op in chain], floats=floats)
    if wide is recipe or not recipe.scheme.float_as_last_resort:
        return wide
    lost = (
        op
        for chain in chains
        if square_step(recipe, *chain[:2]) > TUNING.float_square_step
        for op in chain[:2]
    )
    return replace(wide, widened={**wide.widened, **{op.layer: FLOAT for op in lost}})


def square_step(recipe: Recipe, square: Operator, reduction: Operator) -> float:
    """A 16-bit step of the squares over a small variance. One huge square makes it large."""
    squares, sums = (
        recipe.ranges.observed.get(op.outputs[0], (0, 0)) for op in (square, reduction)
    )
    terms = square.outputs[0].size / reduction.outputs[0].size if reduction.code == "SUM" else 1
    # A row of zeros, such as padding, says nothing of the small variances that matter.
    small = max(sums[0], sums[1] / TUNING.variance_span) / terms
    return HEADROOM * squares[1] / DType.int16.limits[1] / (small + 1e-300)


def _widened(recipe: Recipe, operators: list[Operator], *, floats: bool) -> Recipe:
    """Widen the operators if they are small. `floats` admits those with no 16-bit kernel."""
    scheme, graph = recipe.scheme, recipe.model.main
    if (wide := scheme.wide) is None or scheme.default.activations.bits > 8:
        return recipe
    floats |= wide == FLOAT
    added = {op.layer: wide for op in operators if floats or recipe.resolve(op, wide) != FLOAT}
    layers = {**recipe.widened, **added}
    elements = sum(t.size for t, op in graph.producer.items() if op.layer in layers)
    if not added or elements > TUNING.max_wide_elements * sum(t.size for t in graph.producer):
        return recipe
    return replace(recipe, widened=layers)
