from dataclasses import replace

import numpy as np
import pytest

from pipeline.engine.session import Session
from pipeline.formats.flatbuffer.reader import parse_model, read_model
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.graph import DType, Format, Grid, Model, Operator, Signature, Tensor
from pipeline.rewrite.normalize import normalize
from tests.support.in_memory import deployed
from tests.support.nets import Net, codes
from tests.support.shared import SHARED, needs_shared
from tests.support.sparse import sparse


def same_outputs(source, plain, shape=None, **tolerance):
    x = [Net().normal(*shape or t.shape) for t in source.main.inputs]
    expected, actual = deployed(source).run(x), Session.simulating(plain).run(x)
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, **{"atol": 1e-4, **tolerance})


def pruned(net, *shape):
    return net.normal(*shape) * (net.random.random(shape) < 0.2)


def stored_as(dtype, values, scale, axis=0):
    data = np.asarray(values).astype(dtype.numpy)
    return Tensor("stored", dtype, data.shape, data, Grid.of(dtype, scale, 0, axis))


def test_an_ordinary_model_is_returned_as_it_is():
    net = Net()
    model = net.model(net.dense(net.reshape(net.conv(net.input(1, 4, 4, 2), 3), [1, -1]), 2))
    assert normalize(model) is model


@pytest.mark.parametrize("block", [None, (1, 4), (2, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_densify_is_folded(block, dtype):
    net = Net()
    values = pruned(net, 4, 3, 3, 8).astype(dtype)
    stored = sparse(values, block)
    weights = net.add("DENSIFY", [stored], Tensor("dense", stored.dtype, values.shape))
    if dtype is np.float16:
        weights = net.add("DEQUANTIZE", [weights], values.shape)
    source = net.model(net.conv(net.input(1, 5, 5, 8), 4, weights=weights, name="conv"))
    (conv,) = normalize(source).operators
    assert conv.layer == "conv" and conv.inputs[1].is_float
    np.testing.assert_array_equal(conv.inputs[1].data, values)
    same_outputs(source, normalize(source))


def test_sparse_weights_without_densify_are_quantized(run, tmp_path):
    net = Net()
    y = net.dense(net.input(1, 16), 8, weights=sparse(pruned(net, 8, 16), (1, 4)))
    same_outputs(net.model(y), normalize(net.model(y)))
    assert run(*net.save(tmp_path, y), "experiment=fast").sqnr > 25


@pytest.mark.parametrize("dtype", [DType.int8, DType.uint8])
def test_hybrid_weights_become_float(dtype):
    net = Net()
    integers = net.random.integers(-127, 128, (6, 32))
    source = net.model(net.dense(net.input(1, 32), 6, weights=stored_as(dtype, integers, 0.01)))
    plain = normalize(source)
    np.testing.assert_allclose(plain.operators[0].inputs[1].data, integers * 0.01, rtol=1e-6)
    same_outputs(source, plain, atol=0.1)


def test_a_hybrid_embedding_table_becomes_float():
    net = Net()
    table = stored_as(DType.int8, np.arange(12).reshape(4, 3), 0.5)
    rows = Tensor("rows", DType.int8, (2, 3), grid=table.grid)
    net.add("GATHER", [table, net.input(2, dtype=DType.int32)], rows, "GatherOptions")
    plain = normalize(net.model(net.add("DEQUANTIZE", [rows], (2, 3))))
    assert codes(plain) == ["GATHER"]
    (actual,) = deployed(plain).run([np.array([3, 0], np.int32)])
    np.testing.assert_array_equal(actual, [[4.5, 5, 5.5], [0, 0.5, 1]])


def test_moved_weights_are_folded_and_other_constant_operators_stay():
    net = Net()
    turned = net.add("TRANSPOSE", [net.const(net.normal(8, 4)), net.ints([1, 0])], (4, 8))
    bias = net.reshape(net.const(net.normal(2, 2)), [4])
    y = net.conv(net.input(1, 2, 2, 8), 4, weights=net.reshape(turned, [4, 1, 1, 8]), bias=bias)
    source = net.model(net.map("ADD", y, net.reshape(net.const(net.normal(2, 2)), [4])))
    assert codes(normalize(source)) == ["CONV_2D", "RESHAPE", "ADD"]
    same_outputs(source, normalize(source))


def test_shuffled_weights_are_put_back_in_order():
    net = Net()
    weights = net.normal(32, 3)
    shuffled = [weights[r + i, c] for r in (0, 16) for c in range(3) for i in range(16)]
    y = net.dense(net.input(1, 3), 32, weights=np.reshape(shuffled, (32, 3)))
    net.operators[0] = net.operators[0].with_options(weightsFormat=127)
    (op,) = normalize(net.model(y, file_format=Format.circle)).operators
    assert op.option("weightsFormat") == 0
    np.testing.assert_array_equal(op.inputs[1].data, weights)


def test_a_shared_constant_stays_one_array():
    graphs = []
    for _ in range(2):
        net = Net()
        half = net.const(net.normal(4, 4), DType.float16)
        x = net.input(1, 4)
        for _ in range(2):
            x = net.dense(x, 4, weights=net.add("DEQUANTIZE", [half], (4, 4)))
        graphs.append(net.graph(x))
    model = Model(tuple(graphs), signatures=(Signature("second", 1, {"x": 0}, {"y": 0}),))
    plain = normalize(parse_model(serialize(model)))
    assert codes(plain) == ["FULLY_CONNECTED"] * 4
    assert len({id(op.inputs[1].data) for op in plain.operators}) == 1


def test_dead_operators_go_and_side_effects_stay():
    net = Net()
    x = net.input(4)
    net.map("NEG", net.map("EXP", x))
    handle = Tensor("handle", DType.other, (), extra={"type": "RESOURCE"})
    net.add("VAR_HANDLE", [], handle, "VarHandleOptions", sharedName="state")
    net.operators.append(Operator("ASSIGN_VARIABLE", (handle, net.map("SIN", x)), ()))
    plain = normalize(net.model(net.map("ABS", x)))
    assert codes(plain) == ["VAR_HANDLE", "SIN", "ASSIGN_VARIABLE", "ABS"]


def test_stale_shapes_are_mended():
    net = Net()
    stale = Tensor("stale", DType.float32, (0, 4), shape_signature=(-1, 4))
    net.reshape(net.input(2, 3, 4), [-1, 4], into=stale)
    free = net.input(1, 0, signature=(1, -1))
    outputs = normalize(net.model(stale, free)).main.outputs
    assert [(t.shape, t.shape_signature) for t in outputs] == [((6, 4), None), ((1, 1), (1, -1))]


def transpose_bias(kernel, padding, size, signature=None):
    net = Net()
    inputs = net.input(1, 4, 4, 3, signature=signature), net.const(net.normal(2, kernel, kernel, 3))
    made = net.add("CUSTOM", [*inputs, net.const(net.normal(2))], (1, size, size, 2), name="up")
    extra = {"customOptions": np.array([padding, 2, 2], "<i4").view(np.uint8)}
    custom = replace(net.operators.pop(), custom_code="Convolution2DTransposeBias", extra=extra)
    net.operators.append(custom)
    return net.model(made)


@pytest.mark.parametrize("form", [(2, 1, 8), (3, 1, 8), (4, 1, 8), (3, 2, 9)])
def test_mediapipe_transposed_convolution(form):
    source = transpose_bias(*form)
    assert [(op.code, op.layer) for op in normalize(source).operators] == [("TRANSPOSE_CONV", "up")]
    same_outputs(source, normalize(source))


def test_mediapipe_transposed_convolution_keeps_dynamic_sizes():
    plain = normalize(transpose_bias(3, 2, 9, signature=(-1, -1, -1, 3)))
    assert deployed(plain).run([Net().normal(2, 6, 5, 3)])[0].shape == (2, 13, 11, 2)


@needs_shared
def test_corpus_forms():
    selfie = read_model(SHARED / "corpus/selfie_segmentation/model.tflite")
    assert not {"CUSTOM", "DEQUANTIZE"} & set(codes(normalize(selfie)))
    same_outputs(selfie, normalize(selfie))
    hybrid = read_model(SHARED / "corpus/kws_ds_cnn/model_hybrid.tflite")
    assert not any(tensor.grid for tensor in normalize(hybrid).tensors)
    same_outputs(hybrid, normalize(hybrid), atol=0.05)
    integer = read_model(SHARED / "corpus/kws_ds_cnn/model_int8.tflite")
    assert normalize(integer) is integer
