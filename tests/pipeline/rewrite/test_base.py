"""How rewrites are run and checked."""

from dataclasses import replace

import pytest

from pipeline.errors import UserError
from pipeline.graph.match import require
from pipeline.rewrite.base import each_graph, each_match, rewritten
from tests.support.nets import Net, codes


def chain(*kinds):
    n = Net()
    x = n.input(4)
    for code in kinds:
        x = n.map(code, x)
    return n.model(x)


@each_match
def merge_abs(match, op):
    require(op.code == "ABS")
    after = match.sole_reader(op.outputs[0], "ABS")
    return {op: [replace(op, outputs=after.outputs)], after: []}


def test_of_two_matches_that_overlap_the_first_wins():
    model = chain("ABS", "ABS", "ABS")
    assert [op.layer for op in rewritten(model, merge_abs).operators] == ["abs0", "abs2"]
    assert codes(rewritten(model, merge_abs, merge_abs)) == ["ABS"]
    assert len(model.operators) == 3


def test_a_rewrite_without_a_match_gives_the_same_model():
    model = chain("ABS", "NEG")
    assert rewritten(model, merge_abs) is model


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda a, b: [b], "reads 'abs0', which has no data and no producer"),
        (lambda a, b: [a], "the output 'neg1' has no data"),
        (lambda a, b: [b, a], "out of order"),
        (lambda a, b: [a, replace(a), b], "two producers"),
        (lambda a, b: [replace(a, inputs=b.outputs), b], "cycle"),
        (lambda a, b: [replace(a, code="ADD"), b], "wrong number of inputs"),
    ],
)
def test_a_rewrite_that_breaks_a_graph_is_refused_by_name(change, fault):
    @each_graph
    def careless(graph):
        return graph.with_operators(change(*graph.operators))

    with pytest.raises(UserError, match=f"The rewrite careless left a broken graph: .*{fault}"):
        rewritten(chain("ABS", "NEG"), merge_abs, careless, merge_abs)
