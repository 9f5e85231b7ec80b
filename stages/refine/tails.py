"""Runs what follows the last layers in 16 bits, where it is little and the output is float32.

    logits -> SOFTMAX (8 bits) -> DEQUANTIZE     =>     logits -> SOFTMAX (16 bits) -> DEQUANTIZE

At 8 bits a probability under 1/512 becomes 0, which is most of the error on confident samples,
and a CONCATENATION forces the coarsest grid on all its parts.
"""

from dataclasses import replace

from pipeline.graph import Graph, Operator, Tensor
from pipeline.plan.levels import at_level
from pipeline.plan.recipe import Recipe
from pipeline.targets import FLOAT

# The wide operators together may make this share of the activations.
_MOST_SHARE = 0.05
_GAINING = ("SOFTMAX", "LOGISTIC", "CONCATENATION")


def after_the_layers(graph: Graph) -> set[Tensor]:
    """The activations from which no path leads to a multiply-accumulate."""
    found = set(graph.activations)
    for op in reversed(graph.operators):
        if op.macs or not found.issuperset(op.outputs):
            found.difference_update(op.sources)
    return found


def with_wide_tails(recipe: Recipe) -> Recipe:
    scheme, graph = recipe.scheme, recipe.model.main
    if 16 not in scheme.levels or scheme.default.dtype.bits > 8:
        return recipe
    if any(dtype.bits == 8 and t.is_float for t, dtype in zip(graph.outputs, scheme.output_types, strict=True)):
        return recipe
    wide, last = at_level(16, scheme.default, scheme.target), after_the_layers(graph)
    tails: list[Operator] = []
    made: set[Tensor] = set()
    for op in graph.operators:
        starts = op.code in _GAINING and last.issuperset(op.outputs)
        if (starts or not made.isdisjoint(op.sources)) and recipe.nearest(op, wide) is not FLOAT:
            tails.append(op)
            made.update(op.outputs)
    if not tails or sum(t.size for t in made) > _MOST_SHARE * sum(t.size for t in graph.producer):
        return recipe
    return replace(recipe, widened={op.layer: wide for op in tails})
