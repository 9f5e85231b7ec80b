"""Models as immutable graphs. A rewrite makes a new graph that shares what it left alone."""

from pipeline.graph.model import Format, Graph, Model, Signature
from pipeline.graph.operator import Operator, Options
from pipeline.graph.tensor import Array, DType, Grid, Range, Tensor, constant

__all__ = [
    "Array",
    "DType",
    "Format",
    "Graph",
    "Grid",
    "Model",
    "Operator",
    "Options",
    "Range",
    "Signature",
    "Tensor",
    "constant",
]
