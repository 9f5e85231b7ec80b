import json
import shutil

import pytest

from pipeline.compose.loader import DEMO, compose_config
from pipeline.errors import UserError
from pipeline.run.runner import execute, order
from pipeline.stage import Stage


def stage(needs="", makes=""):
    return type("Made", (Stage,), {"needs": tuple(needs), "makes": tuple(makes)})()


def test_a_maker_runs_first_then_the_revisers_in_config_order_then_the_readers():
    stages = {
        "read": stage("a"),
        "z": stage("a", "a"),
        "y": stage("a", "a"),
        "make": stage("", "a"),
    }
    assert order(stages) == ["make", "z", "y", "read"]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"x": stage("a", "b"), "y": stage("b", "a")}, "cycle: . -> . -> ."),
        ({"x": stage("a")}, "x needs 'a', which no stage makes"),
        ({"x": stage("a", "a")}, "x needs 'a', which no stage makes"),
        ({"x": stage("", "a"), "y": stage("", "a")}, "x and y both make 'a'"),
    ],
)
def test_a_graph_that_cannot_run_is_refused(stages, message):
    with pytest.raises(UserError, match=message):
        order(stages)


class Backwards(Stage):
    needs, makes = ("result", "model"), ("model",)


class Forgetful(Stage):
    makes = ("thing",)

    def run(self, run):
        pass


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"+own._target_={__name__}.Backwards"], "cycle"),
        (["calibrate.enabled=false"], "needs 'ranges'"),
        ([f"+own._target_={__name__}.Backwards", "+own.depth=1"], "depth"),
        ([f"+own._target_={__name__}.Forgetful", "job.stages=[own]"], "return a dict"),
    ],
)
def test_a_users_faulty_stage_is_refused_before_any_work(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        execute(compose_config(overrides), tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["status"] == "failed"
    assert "load" not in result.get("stage_seconds", {})


def test_a_run_never_overwrites_its_source(tmp_path):
    path = shutil.copy(DEMO / "model.circle", tmp_path)
    with pytest.raises(UserError, match="would overwrite"):
        execute(compose_config([f"model.path={path}", f"data.path={DEMO}/samples.npz"]), tmp_path)
    assert (tmp_path / "model.circle").read_bytes() == (DEMO / "model.circle").read_bytes()


def test_the_demo_is_small_and_keeps_its_accuracy(run):
    assert sum(path.stat().st_size for path in DEMO.iterdir()) < 10**6
    error = run(f"data.validation_path={DEMO}/samples.npz").result["error"]
    assert error["top1_float"] > 0.88
    assert error["top1"] > error["top1_float"] - 0.02
