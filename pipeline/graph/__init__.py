"""Models as immutable graphs. A rewrite makes a new graph that shares what it left alone."""

from pipeline.graph.mode import FLOAT, Granularity, Mode
from pipeline.graph.model import Format, Graph, Model, Signature
from pipeline.graph.operator import Operator, Options
from pipeline.graph.ops import Trait
from pipeline.graph.tensor import Array, DType, Grid, Range, Tensor, constant

__all__ = [
    "FLOAT",
    "Array",
    "DType",
    "Format",
    "Granularity",
    "Graph",
    "Grid",
    "Mode",
    "Model",
    "Operator",
    "Options",
    "Range",
    "Signature",
    "Tensor",
    "Trait",
    "constant",
]
