"""Bisection, with the files that it reads and writes."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from stages.solve.bisection import Bisection, depths
from stages.solve.hooks import Hook
from tests.support.nets import Net, classifier
from tests.support.shared import SHARED, corpus, needs_shared
from tests.support.solver_files import final, wide_layers

ONE = "experiment=one", "solver=bisection"
AS_SEARCHED = "experiment=one calibrate.rounded_weights=false"
EVENTS = []


@pytest.fixture
def files(tmp_path):
    return classifier(tmp_path)


def test_depth_counts_split_outputs_and_graph_outputs():
    net = Net()
    first, second = net.split(net.map("ABS", net.input(1, 4)), 1, 2)
    depth, deepest = depths(net.graph(net.map("ADD", first, second)))
    assert (list(depth.values()), deepest) == ([1, 2, 4], 5)


@pytest.mark.parametrize("side", ["front", "back"])
def test_one_side_of_a_cut_is_wide(run, files, side):
    outcome = run(*files, *ONE, f"solver.side={side}", "solver.qerror_ratio=0.8")
    order = list(outcome.result["layers"])
    wide, record = wide_layers(outcome), outcome.result["solver"]
    assert 0 < len(wide) < len(order)
    assert wide == (order[: len(wide)] if side == "front" else order[-len(wide) :])
    assert outcome.result["error"]["mae"] <= 0.8 * record["narrow_mae"] + 0.2 * record["wide_mae"]


def test_the_dumps_have_ones_form(run, files):
    outcome = run(*files, *ONE, "dump.intermediate_models=true")
    folder, steps = outcome.directory / "solver", outcome.result["solver"]["steps"]
    rows = dict(line.split() for line in (folder / "errors.mpq.txt").read_text().splitlines())
    assert list(rows) == ["Q8", "Q16", *map(str, range(1, len(steps) + 1)), "FINAL"]
    assert float(rows["FINAL"]) == pytest.approx(outcome.result["error"]["mae"], rel=1e-4)
    texts = {(folder / f"Configuration_{i + 1}.mpq.json").read_text() for i in range(len(steps))}
    assert len(texts) == len(steps), "a cut was measured twice"
    assert read_model(folder / f"quantized_{len(steps)}.mpq.circle").operators
    assert final(outcome).read_text().startswith('{\n\t"default_granularity" : "channel",\n\t"d')


class Listener(Hook):
    def __getattribute__(self, name):
        return lambda *arguments: EVENTS.append(name)


@dataclass
class Heard(Bisection):
    def hooks(self, *arguments):
        return [Listener()]


def test_hooks_are_called_in_order(run, files):
    EVENTS.clear()
    steps = run(*files, *ONE, f"solver._target_={__name__}.Heard").result["solver"]["steps"]
    iteration = ["begin_iteration", "quantized", "end_iteration"]
    assert ["begin_solver", *iteration * len(steps), "end_solver"] == EVENTS


@pytest.mark.parametrize(
    ("search", "again"),
    [
        ("experiment=one", AS_SEARCHED),
        ("experiment=one quantize.granularity=layer", AS_SEARCHED),
        ("target=circle", "target=circle solver=none"),
        ("target=litert", "target=litert solver=none"),
    ],
)
def test_the_final_configuration_rebuilds_the_model(run, files, search, again):
    solved = run(*files, *search.split(), "solver=bisection")
    assert wide_layers(solved)
    rebuilt = run(*files, *again.split(), f"quantize.quant_config={final(solved)}")
    assert rebuilt.path.read_bytes() == solved.path.read_bytes()


@needs_shared
def test_it_picks_ones_cut_on_resnet8(run, tmp_path):
    rows = map(json.loads, (SHARED / "baselines.jsonl").read_text().splitlines())
    ones = next(r for r in rows if (r["model"], r["peer"]) == ("resnet8", "one bisection front"))
    result = run(*corpus("resnet8", tmp_path), *ONE, "solver.side=front").result
    for figure in ("wide_mac_share", "wide_activation_share", "conversions"):
        assert result["cost"][figure] == pytest.approx(ones[figure])


class TestVisq:
    def test_the_metrics(self, run, tmp_path):
        net = Net()
        x = np.random.default_rng(1).normal(size=(12, 1, 50)).astype(np.float32) / 100
        files = net.save(tmp_path, net.add("NEG", [net.input(1, 50)], (1, 50), name="y"), x0=x)
        outcome = run(*files, "experiment=one", "dump.visq=[MPEIR,MSE,TAE,SRMSE]")
        real = got = x
        for grid in (outcome.model.main.inputs[0].grid, outcome.model.main.outputs[0].grid):
            got = -np.clip(np.round(got / grid.scale) * grid.scale, *grid.span)
        error = np.abs(-got + real).reshape(12, 50)
        expected = {
            "MSE": np.square(error).mean(),
            "TAE": error.sum(1).mean(),
            "MPEIR": (error.max(1) / (np.ptp(x, axis=(1, 2)) + 1e-6)).mean(),
            "SRMSE": np.sqrt(np.square(error).mean()) / grid.scale[0],
        }
        assert expected["MSE"] < 5e-5, "visq would round this to 0"
        for metric, value in expected.items():
            content = json.loads((outcome.directory / f"{metric.lower()}.visq.json").read_text())
            assert content["error"] == [{"y": pytest.approx(value, rel=0.01)}]
            meta = content["meta"]
            assert (meta["model"], meta["metric"]) == ("net.tflite", metric)
            assert [band["b"] < band["e"] for band in meta["colorscheme"]] == [True] * 9

    @pytest.mark.parametrize(("layer", "side"), [("stem", "front"), ("logits", "back")])
    def test_a_file_chooses_the_side(self, run, files, tmp_path, layer, side):
        (tmp_path / "e.json").write_text(json.dumps({"error": [{layer: 1}]}))
        result = run(*files, *ONE, f"solver.visq_file={tmp_path / 'e.json'}").result
        assert result["solver"]["side"] == side
        assert "solver.visq_file" in result["inputs"]

    def test_our_own_file_is_read(self, run, files):
        path = run(*files, "experiment=one", "dump.visq=[TAE]").directory / "tae.visq.json"
        with_file, without = run(*files, *ONE, f"solver.visq_file={path}"), run(*files, *ONE)
        assert with_file.result["solver"]["side"] == without.result["solver"]["side"]

    @pytest.mark.parametrize("text", [None, "{", "[]", '{"error": []}', '{"error": [{"a": NaN}]}'])
    def test_a_bad_file_is_refused_before_calibration(self, run, files, tmp_path, text):
        if text:
            (tmp_path / "e.json").write_text(text)
        with pytest.raises(UserError, match=r"solver\.visq_file"):
            run(*files, *ONE, f"solver.visq_file={tmp_path / 'e.json'}")
        record = json.loads((tmp_path / "run0" / "result.json").read_text())
        assert "calibrate" not in record["stage_seconds"]
