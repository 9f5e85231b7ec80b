"""Rewrites that spare a rounding and leave the float function as it is.

CONV -> RELU                      =>     CONV with a fused RELU
AVERAGE_POOL_2D over everything   =>     MEAN, where a pool must keep its input's coarse grid
"""

from dataclasses import replace

from pipeline.graph import DType, Graph, Operator, Options, constant
from pipeline.graph.operator import Activation
from pipeline.plan.recipe import Recipe

_FUSING = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL")


def fuse(recipe: Recipe) -> Recipe:
    target, pins = recipe.scheme.target, dict(recipe.scheme.pins)
    pool = target.rules["AVERAGE_POOL_2D"]
    changes: dict[Operator, list[Operator]] = {}
    for graph in recipe.model.graphs:
        for op in graph.operators:
            if relu := _lone_relu(graph, op):
                fused = op.with_options(fusedActivationFunction=int(Activation[relu.code]))
                changes[op], changes[relu] = [replace(fused, outputs=relu.outputs)], []
                if found := [pins.pop(x.layer) for x in (op, relu) if x.layer in pins]:
                    pins[op.layer] = max(found, key=lambda precision: precision.dtype.bits)
            elif pool.strict and "MEAN" in target.rules and _is_global_pool(op):
                axes = constant(f"{op.name}_axes", [1, 2], DType.int32)
                options = Options("ReducerOptions", {"keepDims": True})
                inputs = op.sources[0], axes
                changes[op] = [Operator("MEAN", inputs, op.outputs, options, op.layer)]
    if not changes:
        return recipe
    scheme = replace(recipe.scheme, pins=pins)
    return replace(recipe, model=recipe.model.replacing(changes), scheme=scheme)


def _lone_relu(graph: Graph, op: Operator) -> Operator | None:
    if op.code not in _FUSING or op.options is None or op.activation is not Activation.NONE:
        return None
    reader = graph.sole_consumer(op.outputs[0]) if op.outputs[0].is_float else None
    return reader if reader and reader.code in ("RELU", "RELU6") else None


def _is_global_pool(op: Operator) -> bool:
    if op.code != "AVERAGE_POOL_2D" or op.activation is not Activation.NONE:
        return False
    source = op.sources[0]
    window = op.option("filterHeight"), op.option("filterWidth")
    size = (source.shape_signature or source.shape)[1:3]
    return source.is_float and size == window and op.outputs[0].shape[1:3] == (1, 1)
