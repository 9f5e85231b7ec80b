"""A result that is wrong is never written."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.targets.litert import LiteRT
from pipeline.targets.litert.kernels import INT8
from tests.support.nets import Net, classifier

FAST = "experiment=fast"


def dwarfed(folder, reader="reader"):
    """Channel 2 of `spread` takes the whole range, and `reader` ignores it."""
    n = Net()
    gains = np.array([1, 1, 500, 1, 1, 1, 1, 1])
    x = n.dense(n.input(4, 8), 8, name="healthy")
    x = n.dense(x, 8, weights=n.normal(8, 8) * gains[:, None], name="spread")
    x = n.dense(x, 8, weights=n.normal(8, 8) * (gains == 1), name=reader)
    return n.save(folder, n.dense(x, 4, name="last"))


def refusal(run, *overrides):
    with pytest.raises(UserError) as raised:
        run(*overrides)
    return str(raised.value)


@pytest.mark.parametrize("target", ["target=circle", "target=litert"])
def test_the_floor_names_the_tensor_the_cause_and_a_setting_that_works(run, tmp_path, target):
    overrides = *dwarfed(tmp_path), FAST, target
    message = refusal(run, *overrides)
    assert not list(tmp_path.glob("run*/model.*"))
    assert re.search(r"blame:\n  'reader'.*in its input 'spread', channel 2 reaches", message)
    assert "healthy" not in message and "solver=sensitivity" in message
    search, pin, lower = (shlex.split(line, comments=True) for line in message.splitlines()[-3:])
    assert run(*overrides, *search).sqnr > 10
    assert run(*overrides, *pin).sqnr > 15
    assert run(*overrides, *lower).sqnr < 10


@pytest.mark.parametrize("name", ['a"b', "it's", "${oc.env:HOME}", "\\${a} $(b)\\"])
def test_the_setting_works_for_any_name(run, tmp_path, name):
    overrides = *dwarfed(tmp_path, name), FAST
    pin = shlex.split(refusal(run, *overrides).splitlines()[-2], comments=True)
    assert run(*overrides, *pin).sqnr > 15


def test_the_advice_has_no_control_characters(run, tmp_path):
    assert "\x1b" not in refusal(run, *dwarfed(tmp_path, "a\x1b[2J"), FAST)


@pytest.mark.parametrize("other_reader", [False, True])
def test_each_part_of_a_joined_output_counts(run, tmp_path, other_reader):
    n = Net()
    x = n.input(4, 8)
    boxes = n.dense(x, 4, weights=n.normal(4, 8, std=300), name="boxes")
    scores = n.dense(x, 4, name="scores")
    paths = n.save(tmp_path, n.concatenate([boxes, scores], 1), *[scores] * other_reader)
    message = refusal(run, *paths, FAST, "quantize.output_type=int8")
    assert "[1: scores]" in message and "quantize.output_type=float32" in message
    assert re.search(r"'boxes' reaches .* and 'scores' only", message)


@pytest.mark.parametrize("solver", ["solver=none", "solver=sensitivity"])
def test_integer_hardware_is_advised_only_what_it_runs_and_what_helps(run, tmp_path, solver):
    n = Net()
    x = n.input(4, 8)
    boxes, scores = n.dense(x, 4, weights=n.normal(4, 8, std=60)), n.dense(x, 4)
    overrides = *n.save(tmp_path, n.concatenate([boxes, scores], 1)), "experiment=npu", solver
    advice = refusal(run, *overrides).partition("Try next:\n")[2]
    assert "quantize.output_type=int16" in advice
    assert "float" not in advice and "input_type" not in advice
    for line in advice.splitlines():
        assert "float_operators" not in run(*overrides, *shlex.split(line, comments=True)).result


def test_a_mask_is_not_blamed(run, tmp_path):
    n = Net()
    x = n.add("ADD", [n.input(2, 2000), n.const(-1e9 * (np.arange(2000) % 2))], (2, 2000), name="m")
    message = refusal(run, *n.save(tmp_path, n.softmax(x, name="flat")), FAST, "solver.levels=[8]")
    assert re.search(r"blame:\n  'flat'.*below its fixed step.*\nTry", message)


def test_a_file_that_xnnpack_rejects_is_not_written(run, tmp_path, monkeypatch):
    """Without its limit, a layer's output can be finer than XNNPACK's multiplier reaches."""
    n = Net()
    x = n.dense(n.input(1, 8), 2, weights=[[1] * 8, [0] * 8], bias=[-500, 1e-6], act=1)
    paths = *n.save(tmp_path, x), FAST, "dump.min_sqnr_db=null"
    run(*paths)
    row = LiteRT.kernels["FULLY_CONNECTED"]
    monkeypatch.setitem(row, INT8, replace(row[INT8], finest=None))
    assert "XNNPACK, LiteRT's default, rejects" in refusal(run, *paths)


def spoil(monkeypatch, on_xnnpack, change):
    def faulty(model, *, delegate=True):
        session = Session(model, delegate=delegate)
        right = session.run
        session.run = lambda inputs: [
            change(x) if delegate == on_xnnpack else x for x in right(inputs)
        ]
        return session

    monkeypatch.setattr("pipeline.targets.litert.runtime.Session", faulty)


@pytest.mark.parametrize("on_xnnpack", [False, True])
def test_a_file_that_some_kernels_get_wrong_is_not_written(run, tmp_path, monkeypatch, on_xnnpack):
    spoil(monkeypatch, on_xnnpack, lambda x: x[:, ::-1])
    message = refusal(run, *classifier(tmp_path), FAST, "dump.min_sqnr_db=null")
    assert re.search(r"'scores' reaches .* built-in kernels, but .* on XNNPACK", message)


def test_built_in_kernels_that_are_only_less_exact_earn_a_note(run, tmp_path, monkeypatch):
    spoil(monkeypatch, False, lambda x: 0.8 * x)
    notes = run(*classifier(tmp_path), FAST).result["notes"]
    assert any("dB on LiteRT's built-in kernels" in note for note in notes)
