"""circle-mpqsolver's patterns: 16 bits for the parts of LayerNorm and softmax that need them.

LayerNorm   x -> MEAN -> SUB -> [MUL(d, d) -> MEAN -> ADD(eps) -> RSQRT] -> MUL
            x -> MEAN -> [SQUARED_DIFFERENCE -> MEAN -> ADD(eps) -> RSQRT] -> MUL
softmax     x -> REDUCE_MAX -> [SUB -> EXP] -> SUM -> DIV
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.errors import UserError
from pipeline.graph import Graph, Operator, Tensor
from pipeline.graph.operator import Activation
from pipeline.plan.recipe import Layers
from pipeline.targets import Target
from stages.solve.search import Search
from stages.solve.solver import Solver

_RESHAPING = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE")


class Match(NamedTuple):
    wide: list[Operator]
    narrow: list[Operator]


class _Mismatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


def _maker(graph: Graph, tensor: Tensor, *codes: str) -> list[Operator]:
    """The operator of one of these codes that makes a tensor, then any reshapes after it."""
    path = [graph.producer.get(tensor)]
    while path[0] and path[0].code in _RESHAPING:
        path.insert(0, graph.producer.get(path[0].sources[0]))
    _require(path[0] and path[0].code in codes and path[0].activation is Activation.NONE)
    return [op for op in path if op]


def _readers(graph: Graph, tensor: Tensor, code: str) -> list[Operator]:
    """The operators of this code that read a tensor, directly or through reshapes."""
    found = list(graph.consumers[tensor])
    for op in found:
        found += graph.consumers[op.outputs[0]] if op.code in _RESHAPING else ()
    return [op for op in found if op.code == code]


def _axes(op: Operator) -> set[int]:
    """What a reduction reduces, less the axes of size 1."""
    source, axes = op.sources
    _require(axes.is_constant and source.shape)
    return {axis % len(source.shape) for axis in axes.values.flat if source.shape[axis] != 1}


def layernorm(graph: Graph, rsqrt: Operator) -> Match:
    add = _maker(graph, rsqrt.sources[0], "ADD")
    summand, epsilon = sorted(add[0].sources, key=lambda tensor: tensor.is_constant)
    _require(epsilon.is_constant and epsilon.size == 1)
    variance = _maker(graph, summand, "MEAN")
    square = _maker(graph, variance[0].sources[0], "MUL", "SQUARE", "SQUARED_DIFFERENCE")
    difference, sub = square[0], []
    if difference.code != "SQUARED_DIFFERENCE":
        _require(len(set(square[0].sources)) == 1)
        sub = _maker(graph, square[0].sources[0], "SUB")
        difference = sub[0]
    x, centre = sorted(difference.sources, key=lambda tensor: -tensor.size)
    mean = _maker(graph, centre, "MEAN")
    _require(mean[0].sources[0] is x and _axes(mean[0]) == _axes(variance[0]))
    products = _readers(graph, rsqrt.outputs[0], "MUL")
    _require(products)
    return Match([*square, *variance, *add, rsqrt], [*mean, *sub, *products])


def softmax(graph: Graph, div: Operator) -> Match:
    exp, total = _maker(graph, div.sources[0], "EXP"), _maker(graph, div.sources[1], "SUM")
    sub = _maker(graph, exp[0].sources[0], "SUB")
    x, peak = sub[0].sources[0], _maker(graph, sub[0].sources[1], "REDUCE_MAX")
    _require(peak[0].sources[0] is x and total[0].sources[0] is exp[0].outputs[0])
    _require(_axes(peak[0]) == _axes(total[0]) == {len(x.shape) - 1})
    _require(sub[0].sources[1].shape[-1:] == div.sources[1].shape[-1:] == (1,))
    before = [graph.producer[x]] if x in graph.producer else []
    return Match([*sub, *exp], [*before, *peak, *total, div])


# The operator from which each pattern is traced.
_PATTERNS: dict[str, tuple[str, Callable[[Graph, Operator], Match]]] = {
    "layernorm": ("RSQRT", layernorm),
    "softmax": ("DIV", softmax),
}


def matches(graph: Graph, pattern: str) -> list[Match]:
    code, trace = _PATTERNS[pattern]
    found = []
    for op in graph.operators:
        try:
            found += [trace(graph, op)] if op.code == code and op.outputs[0].is_float else []
        except _Mismatch:
            continue
    return found


@dataclass
class Pattern(Solver):
    layernorm: bool = True
    softmax: bool = True

    def check(self, target: Target) -> None:
        super().check(target)
        if not (self.layernorm or self.softmax):
            raise UserError("solver.layernorm and solver.softmax are both false. Set one to true.")

    def solve(self, search: Search) -> Layers:
        graphs = search.recipe.model.graphs
        found = {
            pattern: [match for graph in graphs for match in matches(graph, pattern)]
            for pattern in _PATTERNS
            if getattr(self, pattern)
        }
        search.record["matches"] = {pattern: len(each) for pattern, each in found.items()}
        every = [match for each in found.values() for match in each]
        if not every:
            search.run.note(f"solver=pattern found no {' or '.join(found)} pattern in the model.")
        # Where two patterns disagree on a layer, the wide one wins.
        narrow = {op.layer: search.narrow for match in every for op in match.narrow}
        return search.choice(narrow | {op.layer: search.wide for m in every for op in m.wide})
