"""Bisection and patterns, with the files that they read and write."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

from pipeline.errors import UserError
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import DType
from pipeline.graph.match import matches
from stages.solve import pattern
from stages.solve.bisection import Bisection, depths
from stages.solve.hooks import Hook
from tests.support.nets import Net, classifier, tensor_named
from tests.support.shared import SHARED, corpus, needs_shared

ONE = "experiment=one", "solver=bisection"
AS_SEARCHED = "experiment=one calibrate.rounded_weights=false"
EVENTS = []


@pytest.fixture
def files(tmp_path):
    return classifier(tmp_path)


def final(outcome):
    return outcome.directory / "solver" / "FinalConfiguration.mpq.json"


def wide_layers(outcome):
    layers = json.loads(final(outcome).read_text())["layers"] or []
    return [layer["name"] for layer in layers if layer["dtype"] == "int16"]


def test_depth_counts_split_outputs_and_graph_outputs():
    net = Net()
    first, second = net.split(net.map("ABS", net.input(1, 4)), 1, 2)
    found, deepest = depths(net.graph(net.map("ADD", first, second)))
    assert (list(found.values()), deepest) == ([1, 2, 4], 5)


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
    found = run(*files, *search.split(), "solver=bisection")
    assert wide_layers(found)
    rebuilt = run(*files, *again.split(), f"quantize.quant_config={final(found)}")
    assert rebuilt.path.read_bytes() == found.path.read_bytes()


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


def layernorm(net, x, *, centre_of=None):
    d = net.map("SUB", x, net.reduce("MEAN", centre_of or x, [2], keep=True))
    variance = net.reduce("MEAN", net.map("MUL", d, d), [2], keep=True)
    return net.map("MUL", net.map("RSQRT", net.map("ADD", 1e-5, variance)), d)


def softmax(net, x, axis=2):
    e = net.map("EXP", net.map("SUB", x, net.reduce("REDUCE_MAX", x, [axis], keep=True)))
    return net.add("DIV", [e, net.reduce("SUM", e, [axis], keep=True)], x.shape, "DivOptions")


class TestPattern:
    @pytest.fixture
    def files(self, tmp_path):
        net = Net()
        x = net.dense(net.dense(net.input(1, 4, 8), 8, act=1), 8)
        return net.save(tmp_path, softmax(net, layernorm(net, x)))

    @pytest.mark.parametrize(
        ("overrides", "expected"),
        [
            ([], ["MUL", "MEAN", "ADD", "RSQRT", "SUB", "EXP"]),
            (["solver.softmax=false"], ["MUL", "MEAN", "ADD", "RSQRT"]),
            (["solver.layernorm=false"], ["SUB", "EXP"]),
        ],
    )
    def test_a_recorded_model_needs_no_data(self, run, files, overrides, expected):
        recorded = run(*files, "experiment=one", "dump.recorded=true").directory / "recorded.circle"
        outcome = run(f"model.path={recorded}", "experiment=one", "solver=pattern", *overrides)
        working = [op for op in outcome.model.operators if op.code != "QUANTIZE"]
        assert [op.code for op in working if op.outputs[0].dtype is DType.int16] == expected
        assert len(wide_layers(outcome)) == len(expected)
        assert not (outcome.directory / "solver" / "errors.mpq.txt").exists()

    @pytest.mark.parametrize("target", ["circle", "litert"])
    def test_with_the_default_stages(self, run, files, target):
        outcome = run(*files, "solver=pattern", f"target={target}")
        assert outcome.result["solver"]["matches"] == {"layernorm": 1, "softmax": 1}
        rsqrt = next(op for op in outcome.model.operators if op.code == "RSQRT")
        assert tensor_named(outcome.model, rsqrt.name).dtype.bits > 8
        assert outcome.sqnr > 20

    def test_lookalikes_do_not_match(self):
        net = Net()
        x, other = net.input(1, 4, 8), net.input(1, 4, 8)
        graph = net.graph(layernorm(net, x, centre_of=other), softmax(net, x, axis=1))
        assert [*matches(graph, pattern.layernorm), *matches(graph, pattern.softmax)] == []

    @needs_shared
    @pytest.mark.parametrize(("name", "count"), [("deit_tiny", 25), ("tinybert", 5)])
    def test_the_form_that_converters_write(self, name, count):
        found = [
            *matches(read_model(SHARED / "corpus" / name / "model.tflite").main, pattern.layernorm)
        ]
        wide = [[op.code for op in match.wide] for match in found]
        assert wide == [["SQUARED_DIFFERENCE", "MEAN", "ADD", "RSQRT"]] * count
