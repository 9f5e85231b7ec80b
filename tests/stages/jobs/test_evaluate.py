from dataclasses import replace

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.formats.flatbuffer.writer import write_model
from pipeline.graph import Signature
from tests.support.nets import Net, classifier
from tests.support.shared import SHARED, corpus, judged, needs_shared

FAST = "experiment=fast", "data.holdout=0"


def evaluate(run, overrides, path):
    return run("job=evaluate", *overrides, f"job.quantized_path={path}").result


@pytest.mark.parametrize(
    ("target", "border"), [("litert", "float32"), ("litert", "int8"), ("circle", "uint8")]
)
def test_it_finds_the_figures_of_the_run_that_made_the_model(run, tmp_path, target, border):
    net = classifier(tmp_path)
    borders = f"quantize.input_type={border}", f"quantize.output_type={border}"
    made = run(*net, *FAST, f"target={target}", *borders)
    found = evaluate(run, net, made.path)
    assert found["error"]["mae"] == made.result["error"]["mae"]
    assert found["cost"] == made.result["cost"]
    layers = {layer["name"]: layer["sqnr_db"] for layer in found["layer_errors"]}
    assert layers.keys() >= {"stem", "depthwise", "sum", "logits"}
    assert 30 < layers["stem"] < 60


@pytest.mark.parametrize("by", ["tensor name", "signature"])
def test_inputs_and_outputs_are_paired_by_name(run, tmp_path, by):
    net = Net()
    outputs = net.dense(net.input(1, 8), 4), net.dense(net.input(1, 8), 4)
    overrides = net.save(tmp_path, *outputs)
    made = run(*overrides, *FAST)
    model, graph = made.model, made.model.main
    graph = replace(graph, inputs=graph.inputs[::-1], outputs=graph.outputs[::-1])
    if by == "signature":
        ours = Signature("call", 0, {"a": 0, "b": 1}, {"y": 0, "z": 1})
        write_model(replace(net.model(*outputs), signatures=(ours,)), tmp_path / "net.tflite")
        theirs = Signature("call", 0, {"a": 1, "b": 0}, {"y": 1, "z": 0})
        model = replace(model, signatures=(theirs,))
        borders = enumerate(graph.inputs + graph.outputs)
        graph = graph.rewired({t: replace(t, name=f"other{i}") for i, t in borders})
    write_model(model.with_graphs([graph]), tmp_path / "turned.tflite")
    found = evaluate(run, overrides, tmp_path / "turned.tflite")
    assert found["error"]["mae"] == made.result["error"]["mae"]


def test_an_input_may_differ_by_axes_of_one_but_not_in_layout(run, tmp_path):
    def doubling(*shape):
        net, folder = Net(), tmp_path / str(len(shape)) / str(shape[-1])
        folder.mkdir(parents=True)
        return net.save(folder, net.map("MUL", net.input(*shape), 2.0)), folder / "net.tflite"

    overrides, _ = doubling(1, 4, 3)
    assert evaluate(run, overrides, doubling(1, 4, 3, 1)[1])["error"]["mae"] == 0
    with pytest.raises(UserError, match=r"\[1, 4, 3\].*do not fit.*\[1, 3, 4\]"):
        evaluate(run, overrides, doubling(1, 3, 4)[1])


def test_wrong_arguments_are_explained(run, tmp_path):
    model, data = classifier(tmp_path)
    path = run(model, data, *FAST).path
    with pytest.raises(UserError, match=r"needs job\.quantized_path"):
        run("job=evaluate", model, data)
    with pytest.raises(UserError, match=r"data\.path"):
        evaluate(run, [model], path)
    with pytest.raises(UserError, match="float original"):
        evaluate(run, [f"model.path={path}", data], tmp_path / "net.tflite")
    with pytest.raises(UserError, match="float model that it was made from"):
        evaluate(run, [], path)


@needs_shared
@pytest.mark.parametrize("name", ["resnet8", "kws_ds_cnn", "ad_autoencoder", "vww_mobilenet_v1"])
def test_published_int8_models_score_as_by_the_judge(run, tmp_path, name):
    path = SHARED / "corpus" / name / "model_int8.tflite"
    found = evaluate(run, corpus(name, tmp_path, 20), path)
    expected = judged(name, path, "calibration", 20)
    assert found["error"]["mae"] == pytest.approx(expected["mae"], rel=0.1)
    assert len(found["layer_errors"]) >= 10


@needs_shared
def test_ones_own_models_score_better_at_16_bits(run):
    folder = SHARED / "goldens" / "Conv2D_004"
    overrides = f"model.path={folder}/model.circle", f"data.path={folder}/data.h5"
    found = [
        evaluate(run, overrides, folder / f"minmax_{t}_channel.circle") for t in ("uint8", "int16")
    ]
    narrow, wide = (np.median([x["sqnr_db"] for x in result["layer_errors"]]) for result in found)
    assert 15 < narrow < wide
    assert found[1]["error"]["mae"] < found[0]["error"]["mae"]
