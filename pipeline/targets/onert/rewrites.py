"""The last touches that a model needs for onert."""

from dataclasses import replace

import numpy as np

from pipeline.graph import DType, Grid, Model, Operator, Tensor, constant
from pipeline.graph.match import Matcher, require
from pipeline.rewrite.base import Changes, each_match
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
    name_tensors,
)
