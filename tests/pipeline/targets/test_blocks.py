"""Weights in blocks: their files, their kernels, and their place among the modes."""

import json
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.flatbuffer import ggml
from pipeline.formats.flatbuffer.reader import parse_model, read_model
from pipeline.formats.flatbuffer.schema import schema_of
from pipeline.formats.flatbuffer.writer import serialize, write_model
from pipeline.graph import DType, Format, Granularity, Grid, constant
from pipeline.graph.blocks import searched_scales
from pipeline.graph.tensor import stored
from pipeline.plan.weights import round_weights
from tests.support.nets import RELU, Net

WEIGHTS = "quantize=QuantizeWeights"
INT4 = DType.int4, Granularity.block32


def decibels(real, other):
    return 10 * np.log10(np.square(real).sum() / np.square(real - other).sum())


def tied(folder, width=256, lookup="EMBEDDING_LOOKUP", file_format=Format.tflite):
    """A table that is the last layer's weights too."""
    net = Net()
    table, ids = net.const(net.normal(96, width)), net.input(8, dtype=DType.int32, name="ids")
    if lookup == "GATHER":
        x = net.add(lookup, [table, ids], (8, width), "GatherOptions")
    else:
        x = net.add(lookup, [ids, table], (8, width))
    x = net.dense(net.dense(x, 96, act=RELU, name="narrow"), width, name="wide")
    tokens = net.random.integers(96, size=(40, 8)).astype(np.int32)
    y = net.dense(x, 96, weights=table, name="head")
    return net.save(folder, y, ids=tokens, file_format=file_format), tokens


@pytest.mark.parametrize("block", [32, 64, 128, 256])
def test_litert_computes_what_the_blocks_stand_for(run, tmp_path, block):
    files, tokens = tied(tmp_path)
    made = run(*files, WEIGHTS, f"quantize.granularity=block{block}")
    model = read_model(made.directory / "model.tflite")
    lookup, narrow, wide, head = model.operators
    # Rows of 96 divide only into blocks of 32.
    assert [op.weights.block for op in model.operators] == [block, block, 32, block]
    assert lookup.weights.data is head.weights.data
    assert lookup.weights.grid is head.weights.grid
    x = lookup.weights.values[tokens[0]]
    x = np.maximum(x @ narrow.weights.values.T + narrow.bias.values, 0)
    x = (x @ wide.weights.values.T + wide.bias.values) @ head.weights.values.T + head.bias.values
    real = Interpreter(str(made.directory / "model.tflite"))
    real.allocate_tensors()
    real.set_tensor(real.get_input_details()[0]["index"], tokens[0])
    real.invoke()
    assert decibels(x, real.get_tensor(real.get_output_details()[0]["index"])) > 33
    assert not any("FULLY" in name for name in made.result["latency"]["undelegated"])
    slots = json.loads((made.directory / "quant_params.json").read_text())["operators"]
    assert slots[1]["inputs"][1] == {"inited": True, "num_bits": 4, "block_size": block}


def test_a_searched_scale_beats_the_full_range():
    values = Net().normal(64, 128)
    blocks = values.reshape(64, 4, 32)
    full = np.abs(blocks).max(2, keepdims=True) / 7
    plain = np.square(blocks - np.rint(blocks / full) * full).sum()
    assert searched_scales(values, DType.int4, 32)[1].sum() < 0.8 * plain


@pytest.mark.parametrize("gain", [0, 1e-4, 1e4])
def test_blocks_of_any_size_run(gain):
    net = Net()
    values = net.normal(8, 64)
    values[:, 32:] *= gain
    weights = round_weights(constant("w", values), INT4, 0)
    model, x = (
        net.model(net.dense(net.input(2, 64), 8, weights=weights, bias=None)),
        net.normal(2, 64),
    )
    assert decibels(x @ values.T, Session(model).run([x])[0]) > 18


@pytest.mark.parametrize("gain", [1e-9, 1e9, np.nan])
def test_weights_beyond_float16_scales_are_refused(gain):
    with pytest.raises(UserError, match="'w'"):
        round_weights(constant("w", Net().normal(8, 64) * gain), INT4, 0)


@pytest.mark.parametrize("level", ["dynamic4_b32", "dynamic4_b128"])
def test_calibrated_blocks_beat_the_nearest_and_share_a_tied_table(run, tmp_path, level):
    files, _ = tied(tmp_path)
    keys = *files, f"solver.levels=[{level}]", "solver=none"
    nearest = run(*keys, "refine=none").result["error"]["sqnr_db"]
    made = run(*keys)
    assert made.result["error"]["sqnr_db"] > nearest + 1
    lookup, *_, head = read_model(made.directory / "model.tflite").operators
    assert lookup.weights.data is head.weights.data


def test_a_layer_setting_and_the_solver_choose_blocks(run, tmp_path):
    files, _ = tied(tmp_path)
    pin = "quantize.layer_params=[{name:narrow,dtype:dynamic4_b64}]"
    levels = "solver.levels=[dynamic4_b32,dynamic8]"
    made = run(*files, pin, levels, "solver.max_bytes=62000")
    assert made.result["layers"]["narrow"] == "dynamic4_b64"
    assert set(made.result["layers"].values()) >= {"dynamic4_b32"}
    assert made.result["model"]["bytes"] <= 62000


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("quantize.granularity=block32", "float activations"),
        (f"{WEIGHTS} target=circle quantize.granularity=block64", "no int4 weights"),
    ],
)
def test_blocks_that_the_target_lacks_are_refused(run, tmp_path, keys, words):
    with pytest.raises(UserError, match=words):
        run(*tied(tmp_path)[0], *keys.split())


@pytest.mark.parametrize("block", [16, 32])
def test_another_tools_blocks_are_scored(run, tmp_path, block):
    files, _ = tied(tmp_path)
    model = read_model(tmp_path / "net.tflite")
    weights = model.operators[1].weights
    scales = np.abs(weights.values.reshape(-1, block)).max(1, keepdims=True) / 7
    integers = np.rint(weights.values.reshape(-1, block) / scales).astype(np.int8)
    grid = Grid.in_blocks(DType.int4, scales, block)
    theirs = model.rewired({weights: stored(weights, integers.reshape(weights.shape), grid)})
    write_model(theirs, tmp_path / "theirs.tflite")
    made = run(*files, "job=evaluate", f"job.quantized_path={tmp_path / 'theirs.tflite'}")
    assert 17 < made.result["error"]["sqnr_db"] < 25
    assert ("latency" in made.result) == (block == 32)


def test_the_built_in_kernels_never_get_blocks():
    net = Net()
    weights = round_weights(constant("w", net.normal(8, 64)), INT4, 0)
    model, x = (
        net.model(net.dense(net.input(2, 64), 8, weights=weights, bias=None)),
        net.normal(2, 64),
    )
    # The kernel for blocks would round the input to 8 bits.
    assert decibels(x @ weights.values.T, Session(model, delegate=False).run([x])[0]) > 100


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("zeroPoints", 0, "zero points"), ("blockSize", 64, "corrupt"), ("scales", 99, "corrupt")],
)
def test_other_forms_of_blocks_are_refused(field, value, words):
    net = Net()
    weights = round_weights(constant("w", net.normal(8, 64)), INT4, 0)
    content = serialize(net.model(net.dense(net.input(2, 64), 8, weights=weights)))
    raw = schema_of(Format.tflite).get("Model", "T").InitFromPackedBuf(content)
    setattr(raw.subgraphs[0].tensors[1].quantization.details, field, value)
    builder = flatbuffers.Builder()
    builder.Finish(raw.Pack(builder), b"TFL3")
    with pytest.raises(UserError, match=words):
        parse_model(bytes(builder.Output()))


@pytest.mark.parametrize(("dtype", "kind"), [(DType.int4, "Q4_0"), (DType.int8, "Q8_0")])
class TestGgml:
    def test_the_gguf_library_agrees(self, dtype, kind):
        gguf = pytest.importorskip("gguf", reason="gguf is not installed")
        kind, values = gguf.GGMLQuantizationType[kind], Net().normal(6, 96)
        ours = round_weights(constant("w", values), (dtype, Granularity.block32), 0)
        packed = ggml.encode(ours.data, ours.grid.scale, dtype).reshape(6, -1)
        assert np.array_equal(gguf.dequantize(packed, kind), ours.values)
        theirs = gguf.quantize(values, kind)
        integers, scales = ggml.decode(theirs.reshape(-1), dtype)
        read = replace(ours, data=integers.reshape(6, 96), grid=Grid.in_blocks(dtype, scales, 32))
        assert np.array_equal(read.values, gguf.dequantize(theirs, kind))

    def test_onert_computes_what_is_simulated(self, run, tmp_path, dtype, kind):
        onert = pytest.importorskip("onert", reason="onert has no build for this platform")
        files, tokens = tied(tmp_path, lookup="GATHER", file_format=Format.circle)
        made = run(*files, "target=onert", f"solver.levels=[{kind}]", "solver=none")
        model = read_model(path := made.directory / "model.circle")
        assert {(op.weights.dtype, op.weights.block) for op in model.operators if op.layout} == {
            (dtype, 32)
        }
        real = onert.infer.session(str(path)).infer([tokens[0]])[0]
        simulated = Session.simulating(model).run([tokens[0]])[0]
        assert decibels(simulated, np.reshape(real, simulated.shape)) > 33
