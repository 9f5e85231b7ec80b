"""target=onert, on the real runtime."""

from functools import cache

import numpy as np
import pytest

from pipeline.compose.loader import DEMO, compose_config
from pipeline.engine.remote import RemoteSession
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import DType, Format, Model, Tensor
from pipeline.run.runner import execute
from pipeline.targets.onert import Onert
from pipeline.targets.onert.support import FLOAT_ONLY, KERNELS
from tests.support.nets import Net, classifier, codes, save
from tests.support.onert_cases import CASES
from tests.support.shared import corpus, needs_shared, tool

onert = pytest.importorskip("onert", reason="onert has no build for this platform")

REFUSED_FORMS = {
    *("ADD tanh", "CONCATENATION fused", "CONV_2D grouped", "MEAN of rows", "PAD rank 5"),
    *("ROPE by position", "SLICE rank 5"),
}
RUNNING = [n for n in CASES if n.split()[0] in {*KERNELS, *FLOAT_ONLY} and n not in REFUSED_FORMS]


@cache
def config():
    return compose_config(
        ["experiment=fast", "target=onert", "rewrite=none", "dump.min_sqnr_db=null"]
    )


def quantized(name, folder):
    net = Net()
    made = CASES[name](net)
    net.save(
        folder, *(made if isinstance(made, tuple) else [made]), count=6, file_format=Format.circle
    )
    config().model.path, config().data.path = str(folder / "net.circle"), str(folder / "net.npz")
    execute(config(), folder)
    return net, folder / "model.circle"


def both(path, samples):
    """What onert and the simulation give, by output."""
    real, simulation = onert.infer.session(str(path)), Session.simulating(read_model(path))
    rows = [([np.array(y) for y in real.infer(list(x))], simulation.run(x)) for x in samples]
    sides = (
        [np.array(column) for column in zip(*side, strict=True)] for side in zip(*rows, strict=True)
    )
    return list(zip(*sides, strict=True))


def test_every_row_has_a_case():
    assert {*KERNELS, *FLOAT_ONLY} - {name.split()[0] for name in RUNNING} == {"IF", "WHILE"}


@pytest.mark.parametrize("name", RUNNING)
def test_onert_computes_what_is_simulated(name, tmp_path):
    net, path = quantized(name, tmp_path)
    model, code = read_model(path), name.split()[0]
    written = {"EMBEDDING_LOOKUP": "GATHER", "HARD_SWISH": "MUL"}.get(code, code)
    op = [op for op in model.operators if op.code == written][-1]
    assert any(t.is_quantized for t in (*op.operands, *op.outputs)) == (code in KERNELS)
    step = max((t.grid.scale[0] for t in model.activations if t.grid), default=1e-4)
    step = op.outputs[0].grid.scale[0] if op.outputs[0].grid else step
    for real, simulated in both(path, zip(*net.samples(4).values(), strict=True)):
        # An earlier operator can be a step off, on a tie.
        assert np.quantile(np.abs(real.reshape(-1) - simulated.reshape(-1)), 0.97) <= 1.01 * step


@pytest.mark.parametrize("name", [name for name in CASES if name not in RUNNING])
def test_what_onert_cannot_compute_is_refused(name, tmp_path):
    with pytest.raises(UserError, match=f"onert cannot compute.*{name.split()[0]}"):
        quantized(name, tmp_path)


def test_branches_and_loops(run, tmp_path):
    def body(build):
        net = Net()
        return net.graph(build(net, net.input(1, 4)))

    def small(net, x):
        inputs = net.reduce("REDUCE_MAX", x, [1]), net.const(3.0)
        return net.add("LESS", inputs, Tensor("small", DType.bool, (1,)))

    net = Net()
    x = net.input(1, 4)
    branches = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2}
    y = net.add("IF", [small(net, net.map("MUL", x, 3.0)), x], x.shape, "IfOptions", **branches)
    z = net.add("WHILE", [y], x.shape, "WhileOptions", condSubgraphIndex=3, bodySubgraphIndex=4)
    steps = [lambda n, x, c=c: n.map("ADD", x, c) for c in (0.5, -0.5, 1.0)]
    model = Model((net.graph(z), *map(body, (*steps[:2], small, steps[2]))))
    files = save(tmp_path, model, net.samples())
    path = run(*files, "target=onert", "experiment=fast", "dump.min_sqnr_db=null").path
    [(real, simulated)] = both(path, zip(*net.samples(20).values(), strict=True))
    assert np.median(np.abs(real - simulated)) < 0.05


def agreement(path, images):
    [(real, simulated)] = both(path, zip(images))
    return np.mean(real.argmax(-1) == simulated.argmax(-1))


def test_the_demo_agrees_on_top_1(run):
    outcome = run("target=onert")
    image = outcome.model.main.inputs[0]
    stored = np.load(DEMO / "samples.npz")
    images = next(stored[key] for key in stored if key != "labels").astype(np.float32)
    assert agreement(outcome.path, images.reshape(-1, *image.shape)) >= 0.97


@needs_shared
def test_resnet8_agrees_on_top_1(run, tmp_path):
    outcome = run(*corpus("resnet8", tmp_path), "target=onert")
    [images], _ = tool("load").load("resnet8", "test")
    assert agreement(outcome.path, images.reshape(-1, 1, 32, 32, 3)) >= 0.97


@pytest.mark.parametrize(
    "override",
    [
        "quantize.granularity=channel",
        "quantize.output_model_dtype=int16",
        "quantize=QuantizeWeights",
    ],
)
def test_schemes_that_onert_gets_wrong_are_refused(run, tmp_path, override):
    with pytest.raises(UserError, match="target=onert"):
        run(*classifier(tmp_path), "target=onert", override)


@pytest.mark.parametrize(
    "override",
    ["quantize=QuantizeDequantizeWeights", "quantize.then=[ConvertToFakeQuantizedModel]"],
)
def test_float_results_run(run, tmp_path, override):
    outcome = run(*classifier(tmp_path), "target=onert", "experiment=fast", override)
    [(real, simulated)] = both(outcome.path, zip(Net().normal(5, 1, 8, 8, 3)))
    np.testing.assert_allclose(real, simulated, atol=0.02)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_result_is_scored_and_timed_on_onert(run, tmp_path, dtype, monkeypatch):
    files = classifier(tmp_path)
    types = f"quantize.input_type={dtype}", f"quantize.output_type={dtype}"
    calls, remote_run = [], RemoteSession.run
    monkeypatch.setattr(RemoteSession, "run", lambda *x: calls.append(x) or remote_run(*x))
    real = run(*files, "target=onert", "experiment=fast", *types)
    assert len(calls) == real.result["error"]["samples"]
    assert real.result["latency"]["ms"] > 0
    assert real.sqnr > 20
    monkeypatch.setattr(Onert.runtime, "is_simulated", True)
    simulated = run(*files, "target=onert", "experiment=fast", "cache.enabled=false", *types)
    assert "latency" not in simulated.result
    assert simulated.sqnr == pytest.approx(real.sqnr, abs=2)


def test_the_pool_stays_and_no_advice_leads_to_a_misread_file(run, tmp_path):
    net = Net()
    x = net.pool(net.conv(net.input(1, 8, 8, 3), 8, 3, act=1), "AVERAGE_POOL_2D", 8)
    files = net.save(tmp_path, net.dense(net.reshape(x, [1, 8]), 4))
    assert "AVERAGE_POOL_2D" in codes(run(*files, "target=onert", "solver=none").model)
    with pytest.raises(UserError) as refused:
        run(*files, "target=onert", "quantize=QuantizeWeights")
    assert "target=circle" not in str(refused.value)
