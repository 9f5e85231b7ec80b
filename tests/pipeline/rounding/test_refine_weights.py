"""Operators as matrix products, compensated rounding, bias correction and 4-bit weights."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from pipeline.engine.score import Scorer, decibels
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.graph import DType, Granularity, Mode, constant
from pipeline.plan.recipe import Rounding
from pipeline.plan.weights import round_weights
from pipeline.rounding.calibrated import calibrate_weights, corrected
from pipeline.rounding.gptq import Compensator
from pipeline.rounding.patches import Patches
from pipeline.targets.litert import LiteRT
from tests.support.in_memory import recipe_of, runtimes, samples_of
from tests.support.nets import RELU, Net

SAME, VALID = 0, 1


def assert_patches_give_the_output(n, output):
    model, values = n.model(output), n.normal(*n.inputs[0].shape)
    [op], [expected] = model.operators, Session(model, delegate=False).run([values])
    patches = Patches(op, 0)
    patches.count = 10**6
    matrix = patches.matrix(op.operands[1].values)
    product = patches.take(0, values) @ matrix.mT
    np.testing.assert_allclose(product.swapaxes(0, 1).reshape(expected.shape), expected, atol=1e-4)
    np.testing.assert_array_equal(patches.weights(matrix), op.operands[1].values)


@pytest.mark.parametrize("padding", [SAME, VALID])
@pytest.mark.parametrize(
    ("code", "depth", "out"),
    [
        ("CONV_2D", 4, 5),
        ("CONV_2D", 2, 6),
        ("DEPTHWISE_CONV_2D", 4, 4),
        ("DEPTHWISE_CONV_2D", 4, 8),
    ],
)
def test_patches_of_convolutions(code, depth, out, padding):
    for (h, w), stride, dilation in itertools.product([(1, 1), (3, 3), (2, 4)], (1, 2, 3), (1, 2)):
        n = Net()
        x, plain = n.input(2, 8, 9, 4), code == "CONV_2D"
        weights = n.const(n.normal(out, h, w, depth) if plain else n.normal(1, h, w, out))
        fields = {"strideH": stride, "strideW": 2, "dilationHFactor": dilation, "padding": padding}
        fields |= {} if plain else {"depthMultiplier": out // 4}
        size = -(-(8 - padding * (h - 1) * dilation) // stride), -(-(9 - padding * (w - 1)) // 2)
        table = "Conv2DOptions" if plain else "DepthwiseConv2DOptions"
        made = n.add(code, [x, weights, n.const(np.zeros(out))], (2, *size, out), table, **fields)
        assert_patches_give_the_output(n, made)


@pytest.mark.parametrize("padding", [SAME, VALID])
def test_patches_of_transposed_convolutions(padding):
    for k, stride in itertools.product((1, 2, 3, 4), (1, 2, 3)):
        for extra in range(stride):
            n = Net()
            x = n.input(1, 4, 3, 2)
            shape = 1, *((size - 1) * stride + (k if padding else 1) + extra for size in (4, 3)), 5
            inputs = n.ints(shape), n.const(n.normal(5, k, k, 2)), x
            fields = {"strideH": stride, "strideW": stride, "padding": padding}
            made = n.add("TRANSPOSE_CONV", inputs, shape, "TransposeConvOptions", **fields)
            assert_patches_give_the_output(n, made)


def test_patches_of_dense_layers():
    n = Net()
    assert_patches_give_the_output(n, n.dense(n.input(2, 3, 7), 5, bias=None))


@pytest.mark.parametrize("granularity", [Granularity.layer, Granularity.channel])
@pytest.mark.parametrize("dtype", [DType.uint8, DType.int8, DType.int4])
def test_compensated_rounding_beats_the_nearest(dtype, granularity):
    n = Net()
    inputs = n.normal(2000, 8) @ n.normal(8, 80) + n.normal(2000, 80, std=0.3)
    weights, mode = n.normal(12, 80), Mode(DType.int8, dtype, granularity)
    integers, grid = Compensator([(inputs.T @ inputs)[None]]).round(weights[None], mode)
    nearest = round_weights(constant("", weights), (dtype, granularity), 0).values
    ours, plain = (np.std(inputs @ (x - weights).T) for x in (grid.real(integers[0]), nearest))
    assert ours < 0.4 * plain
    assert len(grid.scale) == (12 if granularity is Granularity.channel else 1)
    assert (
        dtype.limits[0] + (dtype is DType.int8)
        <= integers.min()
        < integers.max()
        <= dtype.limits[1]
    )
    assert dtype is DType.uint8 or not grid.zero_point.any()


@pytest.mark.parametrize("bias", ["random", None])
def test_bias_correction_restores_the_mean_output(bias):
    n = Net()
    model, values = n.model(n.dense(n.input(1, 32), 6, bias=bias)), 3 + n.normal(50, 1, 32)
    samples = samples_of({"x": values})
    recipe = recipe_of(model, samples, LiteRT(), weight_bits=4)
    [op], mode = model.operators, recipe.scheme.default
    [calibrated] = calibrate_weights(
        replace(recipe, rounding=Rounding(correct_bias=True)), samples, mode
    )
    plain = recipe.rounded(op, mode)

    def shift(weights, bias):
        return values.mean((0, 1)) @ weights.values.T + (0 if bias is None else bias)

    exact, better = (
        shift(op.inputs[1], plain.bias),
        corrected(op, plain, calibrated.mean, calibrated.mean),
    )
    assert np.abs(shift(plain.weights, plain.bias) - exact).max() > 0.1
    np.testing.assert_allclose(shift(better.weights, better.bias), exact, atol=1e-4)


def every_weighted_operator(folder):
    n = Net()
    x = n.depthwise(n.conv(n.input(1, 4, 4, 4), 16, 3, act=RELU), name="depthwise")
    x = n.dense(n.reshape(n.deconv(x, 4), [1, 256]), 64)
    images = n.normal(64, 3) @ n.normal(3, 64)
    files = n.save(folder, x, x0=images.reshape(64, 1, 4, 4, 4))
    return (*files, "solver=none", "dump.min_sqnr_db=null"), n.model(x), images


def weight_types(model):
    return [op.inputs[1].dtype.name for op in model.operators if op.layout]


def test_4_bit_weights_are_packed_and_right_on_litert(run, tmp_path):
    files, model, images = every_weighted_operator(tmp_path)
    narrow, eight = run(*files, "quantize.weight_bits=4"), run(*files)
    plain = run(*files, "quantize.weight_bits=4", "refine=none")
    assert weight_types(narrow.model) == ["int4", "int4", "int8", "int4"]
    assert eight.path.stat().st_size - narrow.path.stat().st_size > 256 * 64 / 2
    assert narrow.sqnr > plain.sqnr + 6
    scorer = Scorer(model, samples_of({"x": images.reshape(64, 1, 4, 4, 4)}))
    for name, session in runtimes(narrow.model).items():
        score = scorer.score(session)
        assert decibels(score.signal.sum(), score.noise.sum()) > plain.sqnr + 6, name


def test_a_16_bit_depthwise_layer_keeps_8_bit_weights(run, tmp_path):
    files, _, _ = every_weighted_operator(tmp_path)
    outcome = run(*files, "quantize.weight_bits=4", "quantize.output_model_dtype=int16")
    assert weight_types(outcome.model) == ["int4", "int8", "int8", "int4"]
    assert outcome.sqnr > 20


@pytest.mark.parametrize("target", ["circle", "onert"])
def test_other_targets_refuse_4_bits_before_any_work(run, target, monkeypatch):
    monkeypatch.setattr(Session, "run", lambda *_, **__: pytest.fail("the model ran"))
    with pytest.raises(UserError, match="4-bit weights under uint8"):
        run(f"target={target}", "quantize.weight_bits=4")
