"""Each rewrite before calibration gives the operators that it promises, and the same function."""

import numpy as np
import pytest

from pipeline.engine.session import Session
from pipeline.graph import Model
from pipeline.graph.ops import VALID
from pipeline.rewrite.base import rewritten
from pipeline.targets.litert import LiteRT
from stages.rewrite.cleanup import CLEANUP
from tests.support.nets import RELU, Net, codes, save

NCHW, NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def image(n):
    return n.input(1, 8, 8, 4)


def transposed(n, x, order):
    return n.add("TRANSPOSE", [x, n.ints(order)], [x.shape[axis] for axis in order])


def normalized(n, x, act=0):
    channels = x.shape[-1]
    x = n.map("MUL", x, n.const(n.normal(channels)))
    return n.add("ADD", [x, n.const(n.normal(channels))], x.shape, fusedActivationFunction=act)


def padded_conv(n, before, after):
    amounts = [[0, 0], [before, after], [before, after], [0, 0]]
    side = 8 + before + after
    x = n.add("PAD", [image(n), n.ints(amounts)], (1, side, side, 4))
    inputs = x, n.const(n.normal(6, 3, 3, 4)), n.const(n.normal(6))
    fields = {"strideH": 2, "strideW": 2, "padding": VALID}
    return n.add("CONV_2D", inputs, (1, 4, 4, 6), "Conv2DOptions", **fields)


def computed_weights(n):
    weights = n.map("MUL", transposed(n, n.const(n.normal(8, 5)), [1, 0]), 0.5)
    return n.dense(n.input(2, 8), 5, weights=weights)


def channels_first(n):
    x = n.map("MUL", transposed(n, n.conv(image(n), 6), NCHW), n.const(n.normal(6, 1, 1)))
    return n.conv(transposed(n, n.map("RELU", x), NHWC), 3)


def read_twice(n):
    x = n.conv(image(n), 4)
    return n.map("ADD", n.map("MUL", x, 3.0), x)


def by_matrix(n):
    inputs = n.input(2, 3, 8), n.const(n.normal(1, 8, 5))
    return n.map("ADD", n.add("BATCH_MATMUL", inputs, (2, 3, 5), "BatchMatMulOptions"), 1.5)


CASES = {
    "batch norm": (lambda n: normalized(n, n.conv(image(n), 6), RELU), "CONV_2D"),
    "batch norm, no bias": (
        lambda n: normalized(n, n.depthwise(image(n), bias=None)),
        "DEPTHWISE_CONV_2D",
    ),
    "batch norm, transposed": (
        lambda n: normalized(n, n.deconv(image(n), 6), RELU),
        "TRANSPOSE_CONV RELU",
    ),
    "after an activation": (
        lambda n: normalized(n, n.conv(image(n), 6, act=RELU)),
        "CONV_2D MUL ADD",
    ),
    "a constant by position": (
        lambda n: n.map("MUL", n.conv(image(n), 8), n.const(n.normal(8, 1))),
        "CONV_2D MUL",
    ),
    "from a constant": (lambda n: n.map("SUB", 1.0, n.conv(image(n), 6)), "CONV_2D SUB"),
    "another reader": (read_twice, "CONV_2D MUL ADD"),
    "computed weights": (computed_weights, "FULLY_CONNECTED"),
    "channels first": (channels_first, "CONV_2D CONV_2D"),
    "two transposes": (lambda n: transposed(n, transposed(n, image(n), NCHW), NCHW), "TRANSPOSE"),
    "same padding": (lambda n: padded_conv(n, 0, 1), "CONV_2D"),
    "other padding": (lambda n: padded_conv(n, 1, 1), "PAD CONV_2D"),
    "a constant matrix": (by_matrix, "FULLY_CONNECTED"),
    "windows apart": (lambda n: n.deconv(image(n), 3, 2), "CONV_2D DEPTH_TO_SPACE"),
    "a global pool": (lambda n: n.pool(image(n), "AVERAGE_POOL_2D", 8), "MEAN"),
}


def assert_same_function(before, after, n):
    sample = [values[0] for values in n.samples(1).values()]
    expected, actual = (Session.simulating(model).run(sample) for model in (before, after))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_a_form_is_rewritten_only_where_that_is_exact(name):
    form, expected = CASES[name]
    n = Net()
    model = n.model(form(n))
    cleaned = rewritten(model, *CLEANUP, *LiteRT.speed_rewrites)
    assert codes(cleaned) == expected.split()
    assert [t.name for t in cleaned.main.outputs] == [t.name for t in model.main.outputs]
    assert_same_function(model, cleaned, n)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ("target=circle", False),
        ("target=onert", False),
        ("quantize.allow_float=false", False),
        ("experiment=one", True),
        ("rewrite=none", True),
        ("quantize=QuantizeWeights", True),
    ],
)
def test_which_runs_clean_the_graph(run, tmp_path, settings, kept):
    n = Net()
    outcome = run(*n.save(tmp_path, normalized(n, n.conv(image(n), 6))), settings)
    assert ("MUL" in codes(outcome.model)) == kept


def test_a_layer_setting_finds_an_operator_that_was_folded_away(run, tmp_path):
    n = Net()
    files = n.save(tmp_path, n.conv(normalized(n, n.conv(image(n), 6, name="first")), 4))
    for selector in "op_type:MUL", "name:first":
        outcome = run(*files, f"quantize.layer_params=[{{{selector},dtype:float32}}]")
        weights = [op.weights for op in outcome.model.operators if op.layout]
        assert [tensor.is_quantized for tensor in weights] == [False, True]


@pytest.mark.parametrize("target", ["target=circle", "target=litert"])
def test_the_body_of_a_composite_is_quantized_at_each_call(run, tmp_path, target):
    body, n = Net(1), Net()
    inner = body.graph(body.dense(body.input(1, 32), 32), name="block")
    x = n.input(1, 32)
    for _ in range(2):
        x = n.add("STABLEHLO_COMPOSITE", [x], x.shape, "StableHLOCompositeOptions")
        n.operators[-1] = n.operators[-1].with_options(decompositionSubgraphIndex=1, name="block")
    outcome = run(*save(tmp_path, Model((n.graph(x), inner)), n.samples()), target)
    layers = [op for op in outcome.model.operators if op.layout]
    assert len(outcome.model.graphs) == 1 and outcome.sqnr > 30
    assert [op.outputs[0].is_quantized for op in layers] == [True, True]
    assert not any("branch" in note for note in outcome.result["notes"])
