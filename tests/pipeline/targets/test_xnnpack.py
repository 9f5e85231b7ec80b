"""LiteRT results stay on XNNPACK's fast kernels, and the modes with float activations are right."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline.engine.session import Session
from pipeline.graph import DType, Mode
from pipeline.graph.ops import VALID
from pipeline.targets.litert import LiteRT
from tests.support.in_memory import quantized, runtimes, samples_of, worst_sqnr
from tests.support.kernel_cases import CASES, CaseNet
from tests.support.nets import Net, classifier, codes

TARGET = LiteRT()
LEAST_DB = {"dynamic4": 12, "dynamic8": 30, "weights8": 35, "weights16": 60}


def conv_3d(n, code="CONV_3D"):
    x, shape = n.input(1, 4, 5, 6, 8), (1, 4, 5, 6, 8)
    inputs = n.const(n.normal(3, 3, 3, 8, 8)), x, n.const(n.normal(8))
    inputs = (x, *inputs[::2]) if code == "CONV_3D" else (n.ints(shape), *inputs)
    return n.add(code, inputs, shape, "Conv3DOptions", strideD=1, strideH=1, strideW=1)


def by_matrices(n, transposed):
    inputs = n.input(3, 5, 16), n.const(n.normal(3, 16, 16) * np.geomspace(0.3, 1, 16))
    return n.add("BATCH_MATMUL", inputs, (3, 5, 16), "BatchMatMulOptions", adjY=transposed)


LAYERS = {
    "convolution": lambda n: n.conv(n.input(1, 6, 6, 8), 8, 3),
    "pointwise": lambda n: n.conv(n.input(2, 6, 6, 32), 8, act=3),
    "depthwise": lambda n: n.depthwise(n.input(1, 6, 6, 8)),
    "transposed": lambda n: n.deconv(n.input(1, 4, 4, 8), 4),
    "dense": lambda n: n.dense(n.input(2, 3, 32), 8),
    "dense, odd and without a bias": lambda n: n.dense(n.input(1, 33), 8, bias=None),
    "matrices": lambda n: by_matrices(n, False),
    "transposed matrices": lambda n: by_matrices(n, True),
    "LSTM": lambda n: n.recurrent(n.input(1, 6, 16), 16),
    "3D": conv_3d,
    "transposed 3D": lambda n: conv_3d(n, "CONV_3D_TRANSPOSE"),
}


def built(form, net=None):
    net = net or Net()
    outputs = form(net)
    model = net.model(*outputs if isinstance(outputs, tuple) else [outputs])
    return model, samples_of(net.samples())


@pytest.mark.parametrize("level", LEAST_DB)
@pytest.mark.parametrize("name", LAYERS)
def test_a_mode_with_float_activations_is_right_small_and_simulated_truly(name, level):
    model, samples = built(LAYERS[name])
    result = quantized(model, samples, TARGET, levels=[level])
    assert all(tensor.is_float for tensor in result.main.activations)
    largest = max((t for t in result.tensors if t.is_constant), key=lambda t: t.size)
    assert largest.dtype.bits <= max(TARGET.levels[level].weights.bits, 8)
    assert worst_sqnr(model, result, samples) > LEAST_DB[level]
    sessions = runtimes(result)
    simulated, real = (sessions[key].run(samples[0]) for key in ("simulation", "XNNPACK"))
    np.testing.assert_allclose(simulated, real, rtol=1e-4, atol=1e-4)
    assert undelegated(result) - {"DEQUANTIZE"} == undelegated(TARGET.export(model))


def undelegated(model):
    return {op.code for op in Session(model).undelegated()}


@pytest.mark.parametrize("code", CASES)
def test_xnnpack_takes_each_operator_of_a_result_that_it_takes_in_float(code):
    model, samples = built(next(iter(CASES[code].values())), CaseNet())
    assert undelegated(quantized(model, samples, TARGET)) <= undelegated(TARGET.export(model))


def activated(folder):
    n = Net()
    x = n.conv(n.input(1, 16, 16, 8), 16, 3)
    x = n.conv(n.map("PRELU", x, n.const(n.normal(1, 1, 16))), 16, 3)
    x = n.conv(n.map("HARD_SWISH", x), 16, 3)
    return n.save(folder, n.softmax(n.pool(x, "AVERAGE_POOL_2D")))


@pytest.mark.parametrize(
    "settings",
    [
        "seed=0",
        "solver=none",
        "solver=bisection",
        "solver.min_sqnr_db=50",
        "experiment=fast",
        "experiment=transformer",
        "quantize=QuantizeWeights quantize.weight_bits=4 quantize.hybrid=true",
    ],
)
def test_no_preset_leaves_xnnpack(run, tmp_path, settings):
    outcome = run(*activated(tmp_path), *settings.split())
    assert outcome.result["latency"]["undelegated"] == [] == Session(outcome.model).undelegated()


def test_integers_only_keeps_the_slow_kernels_and_names_them(run, tmp_path):
    outcome = run(*activated(tmp_path), "quantize.allow_float=false")
    assert "float_operators" not in outcome.result
    assert any(name.startswith("PRELU") for name in outcome.result["latency"]["undelegated"])


def test_an_operator_that_must_be_float_keeps_small_weights(run, tmp_path):
    n = Net()
    outcome = run(*n.save(tmp_path, n.dense(n.recurrent(n.input(1, 6, 64), 64), 4)))
    assert outcome.path.stat().st_size < 0.4 * (tmp_path / "net.tflite").stat().st_size
    assert outcome.result["cost"]["wide_mac_share"] > 0.9


def test_cheap_operators_between_float_ones_stay_float():
    def norm(n):
        x = n.dense(n.input(4, 32), 32)
        spread = n.reduce("MEAN", n.map("SQUARED_DIFFERENCE", x, 0.5), [1], keep=True)
        return n.map("RSQRT", n.map("ADD", spread, 1e-3))

    assert codes(quantized(*built(norm), TARGET)).count("QUANTIZE") == 1


@pytest.mark.parametrize(
    ("taps", "stride", "pad"), [(3, 2, None), (5, 2, None), (3, 2, 1), (7, 2, 3), (4, 4, 0)]
)
def test_folded_columns_give_the_same_integers(taps, stride, pad):
    def stem(n):
        x = n.input(1, 64, 64, 3)
        if pad:
            amounts = n.ints([[0, 0], [pad, pad], [pad, pad], [0, 0]])
            x = n.add("PAD", [x, amounts], (1, 64 + 2 * pad, 64 + 2 * pad, 3))
        inputs = x, n.const(n.normal(32, taps, taps, 3)), n.const(n.normal(32))
        fields = {"strideH": stride, "strideW": stride, "padding": VALID * (pad is not None)}
        side = 64 // stride
        return n.add("CONV_2D", inputs, (1, side, side, 32), "Conv2DOptions", **fields)

    model, samples = built(stem)
    folded, plain = (quantized(model, samples, TARGET, levels=x) for x in (None, [8]))
    assert "RESHAPE" in codes(folded) and "RESHAPE" not in codes(plain)
    for delegate in False, True:
        actual, expected = (Session(x, delegate=delegate).run(samples[0]) for x in (folded, plain))
        np.testing.assert_array_equal(actual, expected)


def test_int8_reaches_int16_through_float_unless_that_is_forbidden(run, tmp_path):
    files = *classifier(tmp_path), "quantize.layer_params=[{name:logits,dtype:int16}]"
    for allowed in True, False:
        model = run(*files, f"quantize.allow_float={allowed}").model
        steps = {(op.operands[0].dtype, op.outputs[0].dtype) for op in model.operators}
        assert ((DType.int8, DType.int16) in steps) != allowed


@pytest.mark.parametrize(
    ("form", "layers", "release"),
    [
        ("convolution", {}, b"1.14.0"),
        ("convolution", {"conv_2d0": Mode(DType.int8, DType.int4)}, b"2.11.0"),
        ("transposed", {}, b"2.3.0"),
    ],
)
def test_the_least_runtime_version_follows_the_operators(form, layers, release):
    model, samples = built(LAYERS[form])
    model = replace(model, metadata=(("min_runtime_version", b"1.5.0"),))
    result = quantized(model, samples, TARGET, layers)
    assert dict(result.metadata)["min_runtime_version"].rstrip(b"\0") == release


def test_a_float_transposed_convolution_with_a_bias_has_version_3():
    assert TARGET.export(built(LAYERS["transposed"])[0]).operators[0].version == 3


def test_a_pointwise_convolution_rounds_each_pixel_alone_on_every_kernel():
    n = Net()
    model = n.model(n.conv(n.input(1, 4, 1, 32), 8, bias=np.zeros(8)))
    loudness = np.float32([1, 1e-2, 1e-4, 1e-6])[:, None, None]
    sample = n.normal(1, 4, 1, 32) * loudness
    result = quantized(model, samples_of({"x": [sample]}), TARGET, levels=["dynamic8"])
    [expected] = Session(model).run([sample])
    for session in runtimes(result).values():
        np.testing.assert_allclose(
            session.run([sample])[0] / loudness, expected / loudness, atol=0.1
        )


@pytest.mark.parametrize("depth", [32, 33])
def test_a_pointwise_convolution_with_4_bit_weights_is_right_and_if_even_fast(depth):
    model, samples = built(lambda n: n.conv(n.input(1, 6, 6, depth), 8))
    result = quantized(model, samples, TARGET, weight_bits=4)
    assert any(tensor.dtype is DType.int4 for tensor in result.tensors)
    assert worst_sqnr(model, result, samples) > 15 and bool(undelegated(result)) == depth % 2


def test_hybrid_weights_leave_short_rows_to_float_arithmetic(run, tmp_path):
    n = Net()
    x = n.conv(n.conv(n.input(1, 48, 48, 8), 64, name="short"), 64, 3, name="long")
    outcome = run(*n.save(tmp_path, x, count=2), "quantize=QuantizeWeights", "quantize.hybrid=true")
    assert outcome.result["layers"] == {"short": "weights8", "long": "dynamic8"}


def test_listing_16_bits_takes_every_integer_kernel():
    model, samples = built(lambda n: n.softmax(n.dense(n.input(1, 8), 4)))
    for levels, left in ([8, 32], set()), ([8, 16, 32], {"SOFTMAX"}):
        assert undelegated(quantized(model, samples, TARGET, levels=levels)) == left
