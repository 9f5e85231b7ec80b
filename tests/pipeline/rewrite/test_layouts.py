"""Channels-first graphs, as PyTorch's converters write them, lose their TRANSPOSEs."""

import numpy as np
import pytest

from pipeline.engine.session import Session
from pipeline.rewrite.base import rewritten
from stages.rewrite.cleanup import CLEANUP
from tests.support.nets import RELU, RELU6, Net, codes

FIRST, LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def transposed(net, x, order):
    return net.add("TRANSPOSE", [x, net.ints(order)], [x.shape[axis] for axis in order])


def conv(net, x, out=4):
    return transposed(net, net.conv(transposed(net, x, LAST), out, 3), FIRST)


def normalized(net, x):
    factor, offset = (net.const(net.normal(1, x.shape[1], 1, 1)) for _ in range(2))
    return net.add(
        "ADD", [net.map("MUL", x, factor), offset], x.shape, fusedActivationFunction=RELU
    )


def hard_swish(net, x):
    gate = net.add("ADD", [x, net.const(3)], x.shape, fusedActivationFunction=RELU6)
    return net.map("DIV", net.map("MUL", x, gate), 6.0)


def excited(net, x):
    pooled = net.reshape(net.reduce("MEAN", x, [2, 3], keep=True), [1, 1, 1, 4])
    return net.map("MUL", x, net.reshape(net.conv(pooled, 4), [1, 4, 1, 1]))


def strided(net, x):
    limits = map(net.ints, ([0, 1, 0, 0], [1, 0, 5, 6], [1, 1, 2, 1]))
    return net.add("STRIDED_SLICE", [x, *limits], (1, 3, 3, 6), "StridedSliceOptions", endMask=2)


BETWEEN = {
    "batch norm": normalized,
    "residual": lambda n, x: n.map("ADD", x, normalized(n, conv(n, x))),
    "hard swish": hard_swish,
    "squeeze and excite": excited,
    "dense block": lambda n, x: n.concatenate([x, conv(n, normalized(n, x))], -3),
    "split": lambda n, x: n.map("MUL", *n.split(x, 1, 2)),
    "slice": lambda n, x: n.slice(x, [0, 1, 0, 2], [1, 2, -1, 3]),
    "strided slice": strided,
    "pad": lambda n, x: n.add("PAD", [x, n.ints([[0, 0], [1, 0], [0, 2], [3, 0]])], (1, 5, 7, 9)),
    "constant of rank 3": lambda n, x: n.map("ADD", x, n.const(n.normal(4, 5, 1))),
}


def cleaned(net, *outputs):
    model = net.model(*outputs)
    result = rewritten(model, *CLEANUP)
    sample = [net.normal(*tensor.shape) for tensor in net.inputs]
    for pair in zip(*(Session(m).run(sample) for m in (result, model)), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)
    assert [t.name for t in result.main.outputs] == [t.name for t in model.main.outputs]
    return codes(result)


@pytest.mark.parametrize("name", BETWEEN)
def test_only_the_input_is_transposed(name):
    net = Net()
    x = conv(net, BETWEEN[name](net, conv(net, net.input(1, 3, 5, 6))))
    left = cleaned(net, net.dense(net.reduce("MEAN", normalized(net, x), [3, 2]), 3))
    assert left[0] == "TRANSPOSE" and "TRANSPOSE" not in left[1:] and "RESHAPE" not in left
    assert ("HARD_SWISH" in left) == (name == "hard swish")


def test_batch_norms_are_folded_and_outputs_keep_their_layout():
    net = Net()
    x = normalized(net, conv(net, net.input(1, 3, 5, 6)))
    left = cleaned(net, x, normalized(net, conv(net, x)))
    assert left == ["TRANSPOSE", "CONV_2D", "TRANSPOSE", "CONV_2D", "TRANSPOSE"]


def test_a_layout_stays_where_a_change_would_move_more():
    net = Net()
    x = net.map("ADD", net.input(1, 3, 5, 6), net.input(1, 3, 5, 6))
    assert cleaned(net, transposed(net, x, LAST)) == ["ADD", "TRANSPOSE"]
