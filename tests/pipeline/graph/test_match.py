"""The pattern matcher."""

import pytest

from pipeline.graph.match import Matcher, Mismatch, matches, require, with_constant
from tests.support.nets import RELU, Net


def test_a_pattern_gives_its_result_wherever_every_step_holds():
    def product_under_relu(match, op):
        require(op.code == "RELU")
        return match.producer(op.operands[0], "MUL").operands[1].values.item()

    n = Net()
    x = n.map("RELU", n.input(4))
    for code, operand in ("MUL", 2.0), ("ADD", 3.0), ("MUL", 4.0):
        x = n.map("RELU", n.map(code, x, operand))
    assert list(matches(n.graph(x), product_under_relu)) == [2, 4]


def test_an_output_or_a_tensor_with_two_readers_has_no_sole_reader():
    n = Net()
    x = n.input(4)
    forked = n.map("ABS", x)
    output = n.map("NEG", forked)
    match = Matcher(n.graph(output, n.map("ADD", forked, output)))
    assert match.sole_reader(x).code == "ABS"
    for arguments in [forked], [output], [x, "NEG"]:
        with pytest.raises(Mismatch):
            match.sole_reader(*arguments)


def test_paths_and_readers_pass_through_reshapes():
    n = Net()
    made = n.dense(n.input(1, 4), 4)
    reshaped = n.reshape(n.reshape(made, [2, 2]), [4])
    fused = n.dense(made, 4, act=RELU)
    match = Matcher(n.graph(n.map("ABS", reshaped), n.map("ABS", fused)))
    path = match.path(reshaped, "FULLY_CONNECTED")
    assert [op.code for op in path] == ["FULLY_CONNECTED", "RESHAPE", "RESHAPE"]
    assert [op.operands for op in match.readers(made, "ABS")] == [[reshaped]]
    with pytest.raises(Mismatch):
        match.path(fused, "FULLY_CONNECTED")


def test_a_constant_may_be_on_either_side():
    n = Net()
    x, two = n.input(4), n.const(2.0)
    for operands in (x, two), (two, x), (x, x):
        n.map("MUL", *operands)
    assert list(matches(n.graph(), lambda _, op: with_constant(op))) == [(x, two), (x, two)]
