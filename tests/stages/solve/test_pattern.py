"""The pattern solver, with the files that it writes."""

import pytest

from pipeline.formats.flatbuffer.reader import read_model
from pipeline.graph import DType
from pipeline.graph.match import matches
from stages.solve import pattern
from tests.support.nets import Net, tensor_named
from tests.support.shared import SHARED, needs_shared
from tests.support.solver_files import wide_layers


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
        norms = [
            *matches(read_model(SHARED / "corpus" / name / "model.tflite").main, pattern.layernorm)
        ]
        wide = [[op.code for op in match.wide] for match in norms]
        assert wide == [["SQUARED_DIFFERENCE", "MEAN", "ADD", "RSQRT"]] * count
