"""Circle's own operators, against their formulas."""

import numpy as np
import pytest

from pipeline.engine.session import Session
from pipeline.graph import DType, Format
from tests.support.nets import RELU, Net


def circle_op(code, table, shape, constants, made=None, **fields):
    net = Net()
    inputs = net.input(*shape), *(net.const(c and net.normal(*c, std=0.5)) for c in constants)
    return net, net.add(code, inputs, made or shape, table, **fields)


def computed(net, output):
    """The output, then the inputs as float64."""
    x = net.normal(*net.inputs[0].shape) + 3
    [actual] = Session.simulating(net.model(output, file_format=Format.circle)).run([x])
    constants = (0 if t is None else t.data.astype(float) for t in net.operators[0].inputs[1:])
    return actual, x.astype(float), *constants


def instance_norm(shape=(2, 3, 4, 5), channels=5, **fields):
    constants = [(channels,)] * 2
    return circle_op(
        "INSTANCE_NORM", "InstanceNormOptions", shape, constants, epsilon=0.1, **fields
    )


def rms_norm(shape=(2, 3, 8), channels=8):
    return circle_op("RMS_NORM", "RmsNormOptions", shape, [(channels,)], epsilon=0.1)


def rope(mode=0):
    return circle_op("ROPE", "RoPEOptions", (1, 2, 3, 8), [(1, 1, 3, 8)] * 2, mode=mode)


def gru(batch=1, *, bias=True, sequences=False):
    biases = (12,) if bias else None
    constants = (12, 2), biases, (12, 4), biases, (batch, 4)
    made = 3 if sequences else 1, batch, 4
    return circle_op("GRU", "GRUOptions", (3, batch, 2), constants, made, returnSequences=sequences)


@pytest.mark.parametrize(
    ("shape", "channels"), [((2, 3, 4, 5), 5), ((2, 3, 4, 5), 1), ((2, 3, 6), 3)]
)
@pytest.mark.parametrize("activation", [0, RELU])
def test_instance_norm(shape, channels, activation):
    actual, x, gamma, beta = computed(
        *instance_norm(shape, channels, fusedActivationFunction=activation)
    )
    axes = (1, 2)
    if len(shape) == 3:
        axes, gamma, beta = 2, gamma[:, None], beta[:, None]
    y = gamma * (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.1) + beta
    np.testing.assert_allclose(actual, np.maximum(y, 0) if activation else y, atol=1e-5)


@pytest.mark.parametrize(("shape", "channels"), [((2, 3, 8), 8), ((1, 2, 3, 8), 1)])
def test_rms_norm(shape, channels):
    actual, x, gamma = computed(*rms_norm(shape, channels))
    expected = gamma * x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 0.1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("mode", "a", "b"),
    [(0, np.s_[..., :4], np.s_[..., 4:]), (1, np.s_[..., ::2], np.s_[..., 1::2])],
)
def test_rope_reads_the_table_row_of_each_position(mode, a, b):
    actual, x, sin, cos = computed(*rope(mode))
    np.testing.assert_allclose(actual[a], x[a] * cos[a] - x[b] * sin[a], atol=1e-5)
    np.testing.assert_allclose(actual[b], x[a] * sin[b] + x[b] * cos[b], atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"sequences": True}, {"batch": 2}])
def test_gru(options):
    actual, x, on_input, input_bias, on_state, state_bias, h = computed(*gru(**options))
    history = []
    for step in x:
        a, b = (
            np.split(h @ on_state.T + state_bias, 3, 1),
            np.split(step @ on_input.T + input_bias, 3, 1),
        )
        update, reset = (1 / (1 + np.exp(-a[i] - b[i])) for i in (0, 1))
        h = update * h + (1 - update) * np.tanh(reset * a[2] + b[2])
        history.append(h)
    np.testing.assert_allclose(actual, history if "sequences" in options else [h], atol=1e-5)


@pytest.mark.parametrize("build", [instance_norm, rms_norm, rope, gru])
def test_they_calibrate_and_score(run, tmp_path, build):
    net, output = build()
    outcome = run(*net.save(tmp_path, output, file_format=Format.circle), "experiment=one")
    [op] = [op for op in outcome.model.operators if op.code == net.operators[0].code]
    assert op.outputs[0].dtype is (DType.float32 if build is gru else DType.uint8)
    assert outcome.sqnr > 25


def test_gru_weights_in_the_order_of_their_names():
    net, output = gru()
    x = [net.normal(3, 1, 2)]
    [expected] = Session.simulating(net.model(output, file_format=Format.circle)).run(x)
    op = net.operators[0]
    net.operators[0] = op.with_inputs(dict(zip((3, 4, 1, 2), op.inputs[1:5], strict=True)))
    [actual] = Session.simulating(net.model(output, file_format=Format.circle)).run(x)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("sizes", [None, [0, 3, -1]])
def test_reshape_with_no_shape_or_a_zero(sizes):
    net = Net()
    inputs = [net.input(2, 3, 2, 3), *([net.ints(sizes)] if sizes else [])]
    actual, x, *_ = computed(net, net.add("RESHAPE", inputs, (2, 3, 6)))
    assert np.array_equal(actual, x.reshape(2, 3, 6))
