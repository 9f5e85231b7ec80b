import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeline import UserError, quantize
from pipeline.formats.flatbuffer.writer import serialize
from tests.support.language import saved
from tests.support.nets import Net, classifier
from tests.support.shared import ROOT

FAST = {"experiment": "fast"}


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier(tmp_path)
    return np.load("net.npz")["x0"]


def test_it_gives_the_command_lines_model_in_an_ordinary_run_directory(images, run, tmp_path):
    expected = run("model.path=net.tflite", "data.path=net.npz", "solver=bisection")
    content = (tmp_path / "net.tflite").read_bytes()
    result = quantize(content, images, config={"solver": "bisection"})
    assert result.model == expected.path.read_bytes()
    assert (result.mae, result.sqnr_db) == (expected.result["error"]["mae"], expected.sqnr)
    assert result.cost.macs == expected.result["cost"]["macs"]
    assert result.layers == expected.result["layers"]
    assert result.directory.parent == tmp_path / "outputs"
    assert "Bisection" in (result.directory / ".hydra/config.yaml").read_text()
    assert str(result) in (result.directory / "circle-quant.log").read_text()

    result.directory.rename("moved")
    assert (
        run("job=reproduce", "job.run_path=moved").path.read_bytes() == expected.path.read_bytes()
    )
    sides = f"job.before_path={expected.directory}", "job.after_path=moved"
    assert run("job=diff", *sides).result["diff"]["layers"] == {}


def test_named_inputs_labels_and_nested_values(tmp_path):
    net = Net()
    x = net.map("ADD", net.input(1, 8, name="file"), net.input(1, 8, name="serving/b:0"))
    model = serialize(net.model(net.dense(x, 4, name="it's ${a}, [b]")))
    layers = [{"name": "it's ${a}, [b]", "dtype": "int16"}]
    result = quantize(
        model,
        net.samples(),
        validation=net.samples(9),
        validation_labels=[0] * 9,
        config={
            **FAST,
            "quantize.layer_params": layers,
            "seed": np.int64(3),
            "cache.enabled": False,
        },
        directory=tmp_path / "run",
    )
    assert result.layers["it's ${a}, [b]"].startswith("int16")
    assert result.record["error"]["samples"] == 9
    assert result.top1 is not None


def test_samples_may_come_one_at_a_time(images):
    labels = np.arange(len(images)) % 10
    whole = quantize("net.tflite", images, labels=labels, config=FAST)
    pairs = quantize("net.tflite", zip(images, labels, strict=True), config=FAST)
    lists = quantize("net.tflite", ([image] for image in images), config=FAST)
    assert whole.model == pairs.model == lists.model
    assert pairs.top1 == whole.top1 is not None


def test_bad_input_raises_the_command_lines_message(images):
    with pytest.raises(UserError, match="Did you mean 'qerror_ratio'"):
        quantize("net.tflite", images, config=["solver.qerror_ration=0.5"])
    with pytest.raises(UserError, match="samples"):
        quantize("net.tflite", [images[0], images[:2]])
    with pytest.raises(UserError, match="not a Circle or LiteRT model"):
        quantize(b"no model at all", images)
    with pytest.raises(UserError, match=r"data\.path"):
        quantize("net.tflite")


def test_calls_on_several_threads_do_not_disturb_each_other(images):
    def model(dtype):
        config = {**FAST, "quantize.output_model_dtype": dtype, "cache.enabled": False}
        return quantize("net.tflite", images, config=config).model

    expected = [model("int8"), model("int16")]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model, ["int8", "int16"] * 2)) == expected * 2


APP = """
import logging, os, sys
from dataclasses import dataclass
import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
import pipeline
assert "numpy" not in sys.modules

@dataclass
class Mine:
    rate: float = 0.1

for name in ("config", "schema"):
    ConfigStore.instance().store(name, Mine)

@hydra.main(None, "config", version_base="1.2")
def main(config):
    def state():
        return os.getcwd(), HydraConfig.get(), hydra.version.getbase(), logging.root.handlers[:]

    before = state()
    files = map(hydra.utils.to_absolute_path, ["net.tflite", "net.npz"])
    result = pipeline.quantize(*files, config={"experiment": "fast"}, directory="quantized")
    assert state() == before
    print(config.rate, hydra.compose("schema").rate, result.model_path.name)

main()
"""


def test_it_works_inside_a_users_own_hydra_app(images, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "app.py").write_text(APP)
    command = sys.executable, "app.py", "rate=0.5", "hydra.job.chdir=true", "hydra.run.dir=mine"
    assert subprocess.check_output(command, text=True) == "0.5 0.1 model.tflite\n"
    assert (tmp_path / "mine/quantized/model.tflite").exists()


@pytest.mark.parametrize(("target", "figure"), [("tflm", "arena_bytes"), ("ethos_u", "cycles")])
def test_a_target_with_figures_of_its_own(images, target, figure):
    result = quantize("net.tflite", images, config={**FAST, "target": target})
    assert result.cost.macs > 0 < result.record["cost"][figure]


def test_a_language_model(tmp_path):
    _, *paths = (key.partition("=")[2] for key in saved(tmp_path))
    config = {"experiment": "llm", "solver.levels": ["dynamic8"]}
    result = quantize(*paths, config=config, directory=tmp_path / "run")
    assert 0 < result.record["error"]["kl"] < 0.1 and "KL divergence" in str(result)
