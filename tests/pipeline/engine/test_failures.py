"""A model that cannot run ends quickly, in words about its own layers."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from pipeline.engine import loops
from pipeline.engine.failures import failure
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.graph import DType, Graph, Model, Options
from pipeline.graph.builder import Builder
from pipeline.graph.validation import operator_fault
from tests.support.control_flow import ROW, loop, loop_graphs
from tests.support.nets import RELU, Net, save
from tests.support.shared import ROOT, SHARED, needs_shared


def looping(rounds):
    """A float counter stops growing at 2**24, so with more rounds the loop never ends."""
    n = Net()
    main = n.graph(loop(n, n.input(*ROW), DType.float32, 1))
    graphs = loop_graphs(DType.float32, rounds, lambda body, x: body.map("ADD", x, 1.0))
    return Model((main, *graphs)), n.samples(8)


def test_a_loop_may_use_all_its_rounds_and_no_more(monkeypatch):
    monkeypatch.setattr(loops, "MOST_ROUNDS", 5)
    zeros = [np.zeros(ROW, np.float32)]
    session = Session.simulating(looping(5)[0])
    assert [session.run(zeros)[0].max() for _ in range(2)] == [5, 5]
    with pytest.raises(UserError, match="has not ended after 5 rounds"):
        Session.simulating(looping(6)[0]).run(zeros)


def test_an_endless_loop_is_refused(run, tmp_path):
    with pytest.raises(UserError, match=r"WHILE 'WHILE0_0' has not ended"):
        run(*save(tmp_path, *looping(1e9)))


ENDLESS = """
import signal
from pipeline.engine.session import Session
from pipeline.util.workers import each, use_threads
from tests.pipeline.engine.test_failures import looping

signal.signal(signal.SIGINT, signal.default_int_handler)
model, samples = looping(1e9)
session = Session(model)
use_threads({})
print(flush=True)
try:
    list(each(lambda x: session.run([x]), samples["x0"]))
except KeyboardInterrupt:
    raise SystemExit(130)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_run_inside_a_loop(threads):
    command = sys.executable, "-c", ENDLESS.format(threads)
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == 130
        finally:
            process.kill()


def test_operands_that_do_not_fit_name_the_layer(run, tmp_path):
    n = Net()
    x = n.dense(n.input(*ROW), 8, act=RELU)
    files = n.save(tmp_path, n.add("ADD", [x, n.const(n.normal(5))], ROW, name="odd"))
    with pytest.raises(UserError, match=r"ADD 'odd', which reads \[1, 8\] and \[5\]") as caught:
        run(*files)
    assert "Node" not in str(caught.value)


def test_a_fault_of_the_simulation_is_not_blamed_on_the_model():
    n, b = Net(), Builder()
    model = n.model(n.dense(n.input(*ROW), 8))
    graph = model.main
    made = b.add("ADD", [graph.outputs[0], n.const(n.normal(5))], ROW)
    measuring = Graph(graph.inputs, (made,), (*graph.operators, *b.operators))
    with pytest.raises(UserError, match="fault of circle-quant, not of the model"):
        Session.simulating(model, measuring).run([n.normal(*ROW)])


@pytest.mark.parametrize("error", [RuntimeError(""), MemoryError("std::bad_alloc")])
def test_a_lack_of_memory_names_the_largest_activation(error):
    n = Net()
    graph = n.graph(n.add("TILE", [n.input(*ROW), n.ints([2**20, 1])], (2**20, 8), name="big"))
    assert "'big' of shape [1048576, 8], takes 32 MiB" in str(failure(error, graph))


def test_an_option_that_is_a_list_is_not_taken_for_its_namesake():
    n = Net()
    n.add("STABLEHLO_REDUCE_WINDOW", [n.input(*ROW)], ROW)
    options = Options("StablehloReduceWindowOptions", {"padding": np.int64([0, 0, 3, 3])})
    assert not operator_fault(replace(n.operators[0], options=options))


def test_a_reduction_may_give_its_axis_as_a_scalar(run, tmp_path):
    n = Net()
    x = n.dense(n.input(1, 4, 8), 8, act=RELU)
    mean = n.add("MEAN", [x, n.ints(1)], ROW, "ReducerOptions")
    assert run(*n.save(tmp_path, n.dense(mean, 4))).sqnr > 20


@needs_shared
def test_a_stablehlo_window_is_kept(run):
    path = SHARED / "bad-inputs/reduce_window.tflite"
    assert run(f"model.path={path}", "data=random").result["status"] == "ok"
