"""circle-mpqsolver's patterns: 16 bits for the parts of LayerNorm and softmax that need them.

LayerNorm   x -> MEAN -> SUB -> [MUL(d, d) -> MEAN -> ADD(eps) -> RSQRT] -> MUL
            x -> MEAN -> [SQUARED_DIFFERENCE -> MEAN -> ADD(eps) -> RSQRT] -> MUL
softmax     x -> REDUCE_MAX -> [SUB -> EXP] -> SUM -> DIV
"""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.errors import UserError
from pipeline.graph import Operator
from pipeline.graph.match import Matcher, matches, require, with_constant
from pipeline.plan.recipe import Layers
from pipeline.targets import Target
from stages.solve.search import Search
from stages.solve.solver import Solver


class Match(NamedTuple):
    wide: list[Operator]
    narrow: list[Operator]


def _axes(op: Operator) -> set[int]:
    """Return the axes that a reduction removes, less those of size 1."""
    operand, axes = op.operands
    require(axes.is_constant and operand.shape)
    return {axis % len(operand.shape) for axis in axes.values.flat if operand.shape[axis] != 1}


def layernorm(match: Matcher, rsqrt: Operator) -> Match:
    require(rsqrt.code == "RSQRT" and rsqrt.outputs[0].is_float)
    add = match.path(rsqrt.operands[0], "ADD")
    summand, epsilon = with_constant(add[0])
    require(epsilon.size == 1)
    variance = match.path(summand, "MEAN")
    square = match.path(variance[0].operands[0], "MUL", "SQUARE", "SQUARED_DIFFERENCE")
    difference, sub = square[0], []
    if difference.code != "SQUARED_DIFFERENCE":
        require(len(set(square[0].operands)) == 1)
        sub = match.path(square[0].operands[0], "SUB")
        difference = sub[0]
    x, centre = sorted(difference.operands, key=lambda tensor: -tensor.size)
    mean = match.path(centre, "MEAN")
    require(mean[0].operands[0] is x and _axes(mean[0]) == _axes(variance[0]))
    products = match.readers(rsqrt.outputs[0], "MUL")
    require(products)
    return Match([*square, *variance, *add, rsqrt], [*mean, *sub, *products])


def softmax(match: Matcher, div: Operator) -> Match:
    require(div.code == "DIV" and div.outputs[0].is_float)
    exp, total = match.path(div.operands[0], "EXP"), match.path(div.operands[1], "SUM")
    sub = match.path(exp[0].operands[0], "SUB")
    x, peak = sub[0].operands[0], match.path(sub[0].operands[1], "REDUCE_MAX")
    require(peak[0].operands[0] is x and total[0].operands[0] is exp[0].outputs[0])
    require(_axes(peak[0]) == _axes(total[0]) == {len(x.shape) - 1})
    require(sub[0].operands[1].shape[-1:] == div.operands[1].shape[-1:] == (1,))
    before = [match.graph.producer[x]] if x in match.graph.producer else []
    return Match([*sub, *exp], [*before, *peak, *total, div])


@dataclass
class Pattern(Solver):
    """Widens the sensitive operators of each LayerNorm and softmax, without measuring."""

    layernorm: bool = True
    softmax: bool = True

    def check(self, target: Target) -> None:
        super().check(target)
        if not (self.layernorm or self.softmax):
            raise UserError("solver.layernorm and solver.softmax are both false. Set one to true.")

    def solve(self, search: Search) -> Layers:
        graphs = search.recipe.model.graphs
        by_pattern = {
            pattern.__name__: [match for graph in graphs for match in matches(graph, pattern)]
            for pattern in (layernorm, softmax)
            if getattr(self, pattern.__name__)
        }
        search.record["matches"] = {pattern: len(each) for pattern, each in by_pattern.items()}
        every = [match for each in by_pattern.values() for match in each]
        if not every:
            names = " or ".join(by_pattern)
            search.run.note(f"solver=pattern found no {names} pattern in the model.")
        # Where two patterns disagree on a layer, the wide one wins.
        narrow = {op.layer: search.narrow for match in every for op in match.narrow}
        return search.choice(narrow | {op.layer: search.wide for m in every for op in m.wide})
