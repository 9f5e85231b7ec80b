"""The last touches that a model needs for onert."""

import math
from dataclasses import replace

import numpy as np

from pipeline.graph import DType, Graph, Grid, Model, Operator, Options, Tensor, constant
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.graph.tensor import stored
from pipeline.rewrite.base import Changes, each_graph, each_match
from pipeline.rewrite.bias import add_biases
from pipeline.rewrite.spelling import lookups_to_gathers, spell_out_hard_swishes
from pipeline.targets.blocks import bare_ggml_products
from pipeline.targets.onert.support import refusal

# Moving a divisor from here up to an even number changes an operator's gain by 1% at most.
_LEAST_DIVISOR = 100


def name_tensors(model: Model) -> Model:
    """Name every tensor, because onert crashes on one without a name."""
    nameless = (tensor for tensor in model.tensors if not tensor.name)
    return model.rewired({t: replace(t, name=f"unnamed_{i}") for i, t in enumerate(nameless)})


@each_match
def add_shapes(_: Matcher, op: Operator) -> Changes:
    """Give each RESHAPE a shape input, because onert does not read it from the options."""
    require(op.code == "RESHAPE" and op.input(1) is None)
    shape = op.outputs[0].shape_signature or op.outputs[0].shape
    return {op: [op.with_inputs({1: constant(f"{op.name}_shape", shape, DType.int32)})]}


@each_graph
def copy_read_outputs(graph: Graph) -> Graph:
    """Copy each output that an operator reads too, because onert reuses its memory afterwards."""
    read = [t for t in dict.fromkeys(graph.outputs) if t in graph.producer and graph.consumers[t]]
    inner, b = {t: replace(t, name=f"{t.name}/inner") for t in read}, Builder()
    for tensor, source in inner.items():
        if (sizes := tensor.shape_signature or tensor.shape).count(-1) <= 1:
            b.reshape(source, sizes, into=tensor)
        else:
            b.slice(source, [0] * len(sizes), [-1] * len(sizes), into=tensor)
    return graph.with_operators((*graph.rewired(inner).operators, *b.operators)) if read else graph


@each_match
def add_options(_: Matcher, op: Operator) -> Changes:
    """Give each operator its table of options, because onert crashes without one."""
    require(op.info.options and not op.options and op.code != "RESHAPE")
    return {op: [replace(op, options=Options(f"{op.info.options}Options"))]}


@each_match
def restore_dense_shapes(_: Matcher, op: Operator) -> Changes:
    """Follow FULLY_CONNECTED with a RESHAPE, because onert ignores its option to keep the axes."""
    require(op.code == "FULLY_CONNECTED" and op.option("keepNumDims") and not op.weights.block)
    y, b = op.outputs[0], Builder(op.layer)
    require(len(sizes := y.shape_signature or y.shape) != 2 and sizes.count(-1) <= 1)
    shape = math.prod(y.shape[:-1]), y.shape[-1]
    signature = (-1, shape[1]) if y.is_dynamic else None
    rows = replace(y, name=f"{y.name}/rows", shape=shape, shape_signature=signature)
    b.reshape(rows, sizes, into=y)
    return {op: [replace(op.with_options(keepNumDims=False), outputs=(rows,)), *b.operators]}


@each_match
def rescale_by_products(_: Matcher, op: Operator) -> Changes:
    """Write a QUANTIZE from uint8 to uint8, which onert lacks, as a MUL by one."""
    require(op.code == "QUANTIZE" and op.operands[0].dtype is op.outputs[0].dtype is DType.uint8)
    one = stored(constant(f"{op.name}_one", 1), np.array(1, np.uint8), Grid.of(DType.uint8, 1))
    (b := Builder(op.layer)).map("MUL", op.operands[0], one, into=op.outputs[0])
    return {op: b.operators}


def rounding_once(op: Operator) -> Operator:
    """Nudge an operator's weight scale until onert rounds its sums as the simulation does.

    onert rescales in two rounded steps, so a sum just below half a step goes up. No sum lies
    there if the whole factor is a shade over 1/n, for an even n.
    """
    tensors = op.data_input, op.weights, op.outputs[0]
    incoming, weights, outgoing = (float(t.grid.scale[0]) for t in tensors if t.grid)
    divisor = 2 * round(outgoing / (incoming * weights) / 2)
    if divisor < _LEAST_DIVISOR:
        return op
    scale = np.float32(outgoing / incoming / divisor * (1 + 1 / (1024 * divisor)))

    def rescaled(t: Tensor | None, new: np.float32) -> Tensor | None:
        return replace(t, grid=Grid.of(t.dtype, new, t.grid.zero_point)) if t and t.grid else t

    bias = rescaled(op.bias, scale * np.float32(incoming))
    return op.with_weights(rescaled(op.weights, scale), bias)


def without_hard_swishes(model: Model) -> Model:
    """Spell out each HARD_SWISH, which onert lacks, unless it refuses the model anyway."""
    return model if refusal(model) else spell_out_hard_swishes(model)


LAST_TOUCHES = (
    lookups_to_gathers,
    bare_ggml_products,
    without_hard_swishes,
    add_biases,
    add_shapes,
    add_options,
    restore_dense_shapes,
    rescale_by_products,
    copy_read_outputs,
    name_tensors,
)
