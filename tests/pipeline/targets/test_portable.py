"""A default `target=circle` result is right on onert or refused by it, and never wrong."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest

from pipeline.compose.loader import compose_config
from pipeline.engine.onert_interpreter import OnertInterpreter
from pipeline.engine.remote import RemoteSession
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import DType, Format, Tensor
from pipeline.run.runner import execute
from pipeline.targets.onert.support import has_kernel, refusal
from tests.support.nets import RELU, Net, classifier, codes
from tests.support.onert_cases import CASES
from tests.support.shared import ROOT, SHARED, corpus, needs_shared, tool

pytest.importorskip("onert", reason="onert has no build for this platform")

TOO_MANY_AXES = "PAD rank 5"


def on_onert(path):
    """The file exactly as it was written."""
    return RemoteSession("onert", OnertInterpreter, path.read_bytes(), read_model(path).main)


def assert_right(path, samples):
    model, real = read_model(path), on_onert(path)
    simulation = Session.simulating(model)
    step = max((t.grid.scale[0] for t in model.activations if t.grid), default=1e-4)
    for sample in samples:
        for actual, expected in zip(real.run(sample), simulation.run(sample), strict=True):
            assert (
                np.quantile(np.abs(actual.reshape(-1) - expected.reshape(-1)), 0.95) <= 1.01 * step
            )


@cache
def config(*overrides):
    plain = "experiment=fast", "dump.min_sqnr_db=null", "dump.report=false", "dump.latency=false"
    return compose_config([*plain, *overrides])


def quantized(name, folder, *overrides):
    net = Net()
    made = CASES[name](net)
    outputs = made if isinstance(made, tuple) else [made]
    net.save(folder, *outputs, count=6, file_format=Format.circle)
    settings = config(*overrides)
    settings.model.path, settings.data.path = str(folder / "net.circle"), str(folder / "net.npz")
    execute(settings, folder)
    return folder / "model.circle", list(zip(*net.samples(3).values(), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_each_operator_runs_rightly_if_onert_has_it(name, tmp_path):
    path, samples = quantized(name, tmp_path)
    if (
        all(map(has_kernel, read_model(tmp_path / "net.circle").operators))
        and name != TOO_MANY_AXES
    ):
        assert_right(path, samples)
    else:
        assert refusal(read_model(path))
        with pytest.raises(UserError, match=r"onert cannot run the model: (?!it crashed)"):
            on_onert(path).run(samples[0])


@pytest.mark.parametrize("name", ["SUM rank 3", "RELU", "CONV_2D", "RESHAPE"])
@pytest.mark.parametrize("key", ["allow_float=false", "output_model_dtype=int16"])
def test_what_is_said_to_be_refused_is_refused(name, key, tmp_path):
    path, samples = quantized(name, tmp_path, f"quantize.{key}")
    if refusal(read_model(path)):
        with pytest.raises(UserError, match=r"onert cannot run the model: (?!it crashed)"):
            on_onert(path).run(samples[0])
    else:
        assert_right(path, samples)


def test_the_demo_runs(run):
    outcome = run("target=circle")
    assert outcome.result["runtimes"].startswith("onert")
    assert outcome.result["latency"]["ms"] > 0
    [note] = [note for note in outcome.result["notes"] if note.startswith("On onert")]
    assert float(note.split()[6]) == pytest.approx(outcome.sqnr, abs=2)


def test_dense_layers_keep_their_scales_as_convolutions(run, tmp_path):
    net = Net()
    files = net.save(tmp_path, net.dense(net.dense(net.input(2, 16), 12, act=RELU), 5))
    portable, full = (
        run(*files, "target=circle"),
        run(*files, "target=circle", "quantize.portable=false"),
    )
    assert codes(portable.model)[1:-1] == ["RESHAPE", "CONV_2D", "CONV_2D", "RESHAPE"]
    assert portable.sqnr == pytest.approx(full.sqnr, abs=0.01)
    for preset in (full, run(*files, "experiment=npu"), run(*files, "experiment=one")):
        assert [len(op.weights.grid.scale) for op in preset.model.operators if op.layout] == [12, 5]
        assert "CONV_2D" not in codes(preset.model) and "not onert" in preset.result["runtimes"]


@pytest.mark.parametrize("signature", [(-1, 3, 16), (-1, -1, 16)])
def test_dynamic_sizes_stay_dynamic(run, tmp_path, signature):
    net = Net()
    y = Tensor("y", DType.float32, (1, 3, 5), shape_signature=(*signature[:2], 5))
    inputs = net.input(1, 3, 16, signature=signature), net.const(net.normal(5, 16)), None
    net.add("FULLY_CONNECTED", inputs, y, "FullyConnectedOptions", keepNumDims=True)
    outcome = run(*net.save(tmp_path, y), "target=circle", "experiment=fast")
    assert_right(
        outcome.path, [[net.normal(2, abs(signature[1]) * 3 if signature[1] < 0 else 3, 16)]]
    )


def test_a_layer_behind_a_computed_shape_gets_one_scale(run, tmp_path):
    net = Net()
    x, sizes = net.input(1, 16), Tensor("sizes", DType.int32, (2,))
    net.add("SHAPE", [x], sizes, "ShapeOptions", outType=DType.int32)
    y = net.dense(net.add("RESHAPE", [net.dense(x, 16), sizes], (1, 16)), 5)
    outcome = run(*net.save(tmp_path, y), "target=circle", "experiment=fast")
    assert [len(op.weights.grid.scale) for op in outcome.model.operators if op.layout] == [16, 1]
    assert_right(outcome.path, [[net.normal(1, 16)]])


def test_a_result_that_needs_16_bits_has_no_float_operator(run, tmp_path):
    files = *classifier(tmp_path), "target=circle"
    plain = run(*files)
    wide = run(*files, f"solver.min_sqnr_db={plain.sqnr + 15}")
    assert not refusal(plain.model) and refusal(wide.model) == "int16"
    assert "float_operators" not in wide.result and "onert refuses" in wide.result["runtimes"]


def test_a_form_that_onert_would_miscompute_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"onert would miscompute.*groups.*portable=false"):
        quantized("CONV_2D grouped", tmp_path, "rewrite=none")


@pytest.mark.parametrize("preset", ["npu", "one", "fast"])
def test_lookups_are_written_as_gathers(run, tmp_path, preset):
    net = Net()
    ids = net.input(4, dtype=DType.int32)
    y = net.add("EMBEDDING_LOOKUP", [ids, net.const(net.normal(9, 6))], (4, 6))
    files = net.save(tmp_path, y, x0=net.random.integers(0, 9, (40, 4), "i4"))
    outcome = run(*files, f"experiment={preset}", "target=circle")
    assert codes(outcome.model)[0] == "GATHER" and outcome.sqnr > 35


@needs_shared
@pytest.mark.parametrize("name", ["kws_ds_cnn", "ad_autoencoder"])
def test_corpus_models_reach_their_figure_on_onert(run, tmp_path, name):
    outcome = run(*corpus(name, tmp_path), "target=circle")
    [samples], _ = tool("load").load(name, "test")
    source = read_model(SHARED / "corpus" / name / "model.tflite")
    sessions = Session(source), Session.simulating(outcome.model), on_onert(outcome.path)
    exact, simulated, real = (np.array([s.run([x]) for x in samples[:200]]) for s in sessions)
    assert np.square(real - exact).sum() < 10**0.2 * np.square(simulated - exact).sum()


def test_an_output_that_is_read_again_keeps_its_values(run, tmp_path):
    net = Net()
    state = net.map("EXP", net.input(1, 16))
    outcome = run(
        *net.save(tmp_path, net.dense(state, 4), state), "target=circle", "experiment=fast"
    )
    assert_right(outcome.path, [[net.normal(1, 16)]])


def test_the_manuals_lines_run_the_demos_result(run):
    page = (ROOT / "docs/targets.md").read_text(encoding="utf-8")
    script = page.split("```python\n")[1].split("```")[0]
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=run().directory)
    assert 0 <= int(printed) <= 9


@needs_shared
def test_one_sample_near_a_tie_is_no_miscomputation(run, tmp_path):
    keys = "target=circle", "solver=none", "refine.wide_tensors=false"
    notes = run(*corpus("resnet8_large", tmp_path), *keys).result["notes"]
    assert any(note.startswith("On onert") for note in notes)
