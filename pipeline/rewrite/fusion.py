"""Rewrites that spare a rounding and leave the float function as it is."""

from dataclasses import replace

from pipeline.graph import DType, Operator, Options, Trait, constant
from pipeline.graph.match import Matcher, require
from pipeline.graph.operator import Activation
from pipeline.rewrite.base import Changes, each_match


@each_match
def fuse_activations(match: Matcher, op: Operator) -> Changes:
    """CONV -> RELU     =>     CONV with a fused RELU"""
    require(op.has(Trait.FUSES) and op.options and op.activation is Activation.NONE)
    require(op.outputs[0].is_float)
    relu = match.sole_reader(op.outputs[0], "RELU", "RELU6")
    fused = op.with_options(fusedActivationFunction=int(Activation[relu.code]))
    return {op: [absorbing(fused, relu)], relu: []}


def absorbing(op: Operator, last: Operator) -> Operator:
    """An operator that also does the work of the one after it, and gives that one's outputs."""
    return replace(op, outputs=last.outputs, absorbed=(*op.absorbed, last.layer, *last.absorbed))


@each_match
def global_pools_to_means(_: Matcher, op: Operator) -> Changes:
    """AVERAGE_POOL_2D over everything     =>     MEAN, which has a grid of its own"""
    require(op.code == "AVERAGE_POOL_2D" and op.activation is Activation.NONE)
    x, window = op.operands[0], (op.option("filterHeight"), op.option("filterWidth"))
    require(x.is_float and (x.shape_signature or x.shape)[1:3] == window)
    require(op.outputs[0].shape[1:3] == (1, 1))
    inputs = x, constant(f"{op.name}_axes", [1, 2], DType.int32)
    options = Options("ReducerOptions", {"keepDims": True})
    return {op: [replace(op, code="MEAN", inputs=inputs, options=options, version=1)]}
