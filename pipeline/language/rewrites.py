"""Rewrites that bring a language model into the form in which its weights can be in blocks."""

from collections import Counter
from dataclasses import replace

from pipeline.graph import DType, Graph, Operator, Options, Tensor
from pipeline.graph.builder import Builder
from pipeline.graph.match import Matcher, require
from pipeline.language.interface import ids_of, is_lookup
from pipeline.rewrite.base import Changes, each_graph, each_match

_LONGEST_NAME = 64


@each_match
def to_embedding_lookups(_: Matcher, op: Operator) -> Changes:
    """GATHER of whole rows     =>     RESHAPE -> EMBEDDING_LOOKUP -> RESHAPE"""
    require(op.code == "GATHER" and is_lookup(op) and op.weights.is_float)
    ids, output, b = ids_of(op), op.outputs[0], Builder(op.layer)
    shape = output.shape_signature or output.shape
    require(ids.dtype in (DType.int32, DType.int64) and shape.count(-1) < 2)
    if ids.dtype is DType.int64:
        narrow = ids.like(f"{op.name}/ids", DType.int32)
        fields = {"inDataType": ids.dtype, "outDataType": narrow.dtype}
        ids = b.add("CAST", [ids], narrow, "CastOptions", **fields)
    unknown = ids.is_dynamic
    flat = Tensor(
        f"{op.name}/flat", DType.int32, (ids.size,), shape_signature=(-1,) * unknown or None
    )
    rows = Tensor(f"{op.name}/rows", DType.float32, (ids.size, shape[-1]))
    rows = replace(rows, shape_signature=(-1, shape[-1]) if unknown else None)
    b.add("EMBEDDING_LOOKUP", (b.reshape(ids, [-1], flat), op.weights), rows)
    b.reshape(rows, shape, output)
    return {op: b.operators}


@each_match
def to_gathers(_: Matcher, op: Operator) -> Changes:
    """EMBEDDING_LOOKUP     =>     GATHER"""
    require(op.code == "EMBEDDING_LOOKUP" and is_lookup(op))
    inputs, options = (op.weights, ids_of(op)), Options("GatherOptions")
    return {op: [replace(op, code="GATHER", inputs=inputs, options=options, version=1)]}


@each_graph
def shorten_names(graph: Graph) -> Graph:
    """Cut the long names of inner tensors down to their last modules, without Python's packages.

    A converter spells out the whole path of each, which can take 2% of a 4-bit model's file.
    """
    ends, renamed = {*graph.inputs, *graph.outputs}, {}
    taken = Counter(tensor.name for tensor in graph.tensors)
    for tensor in graph.tensors:
        if len(tensor.name) > _LONGEST_NAME and tensor not in ends:
            modules = tensor.name.partition(";")[0].split("/")[-3:]
            name = "/".join(module.rpartition(".")[2] for module in modules)
            taken[name] += 1
            renamed[tensor] = replace(tensor, name=f"{name};{taken[name]}")
    return graph.rewired(renamed) if renamed else graph
