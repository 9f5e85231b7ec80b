"""Gives a model with dynamic sizes the static shapes that follow from those of its inputs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pipeline.analysis.shapes import sizing_inputs
from pipeline.engine.folding import fold_constants
from pipeline.engine.session import Session
from pipeline.graph import Array, DType, Graph, Model, Tensor, Trait, constant
from pipeline.graph.builder import Builder
from pipeline.rewrite.base import rewritten
from pipeline.rewrite.composites import inline_composites
from pipeline.rewrite.normalize import drop_dead_operators

Shape = tuple[int, ...]


def with_input_shapes(model: Model, shapes: Mapping[Tensor, Shape]) -> Model:
    """Fix the shapes of some inputs and of all that they decide, and fold the shape arithmetic.

    What depends on values, or on another input's dynamic size, stays dynamic.
    """
    model = rewritten(model, inline_composites)
    graph = model.main
    static = _static(graph, {t for t in graph.inputs if t in shapes or not t.is_dynamic})
    # LiteRT cannot give the shape of a scalar, which is an empty tensor.
    found = _measured(model, shapes, [t for t in graph.activations if t in static and t.shape])
    found |= {t: () for t in graph.activations if t in static and not t.shape}
    changes = {t: replace(t, shape=shape, shape_signature=None) for t, shape in found.items()}
    readers = [op for op in graph.operators if op.has(Trait.READS_SHAPE)]
    readers = [
        op for op in readers if op.operands[0] in found and op.outputs[0] not in graph.outputs
    ]
    for op in readers:
        shape, made = found[op.operands[0]], op.outputs[0]
        changes[made] = constant(made.name, shape if op.code == "SHAPE" else len(shape), made.dtype)
    model = model.replacing(dict.fromkeys(readers, ())).rewired(changes)
    return rewritten(model, fold_constants, drop_dead_operators)


def _static(graph: Graph, inputs: set[Tensor]) -> set[Tensor]:
    """The tensors whose shapes follow from the shapes of these inputs."""
    shaped = inputs | {t for t in graph.tensors if t.is_constant or t.is_variable}
    valued = {tensor for tensor in shaped if tensor.is_constant}
    for op in graph.operators:
        if shaped.issuperset(op.operands) and valued.issuperset(sizing_inputs(op)):
            shaped.update(tensor for tensor in op.outputs if tensor.dtype is not DType.other)
            if op.has(Trait.READS_SHAPE) or valued.issuperset(op.operands):
                valued.update(op.outputs)
        else:
            shaped.update(tensor for tensor in op.outputs if op.subgraphs and not tensor.is_dynamic)
    return shaped


def _measured(
    model: Model, shapes: Mapping[Tensor, Shape], tensors: list[Tensor]
) -> dict[Tensor, Shape]:
    """Run the model once on zeros, for the shapes of some of its tensors."""
    graph, b = model.main, Builder()
    sizes = tuple(Tensor("", DType.int32, (len(tensor.shape),)) for tensor in tensors)
    for tensor, size in zip(tensors, sizes, strict=True):
        b.add("SHAPE", [tensor], size, "ShapeOptions", outType=DType.int32)
    probe = model.calling(Graph(graph.inputs, sizes, (*graph.operators, *b.operators)))
    zeros: list[Array] = [np.zeros(shapes.get(t, t.shape), t.dtype.numpy) for t in graph.inputs]
    found = Session.simulating(drop_dead_operators(probe)).run(zeros)
    return {t: tuple(x.tolist()) for t, x in zip(tensors, found, strict=True)}
