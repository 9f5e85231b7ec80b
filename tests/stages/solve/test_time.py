"""On LiteRT the solver minimizes predicted time. No test here depends on a clock."""

import re

import numpy as np
import pytest
import yaml

from pipeline.errors import UserError
from tests.support.nets import RELU, Net, classifier, codes
from tests.support.solver_files import final

PLAIN = "refine=none"


def convolutions(folder):
    """The output of 'spike' has a channel that dwarfs the others, and that nothing reads."""
    n = Net()
    x = n.conv(n.conv(n.input(1, 24, 24, 32), 32, 3, act=RELU, name="first"), 32, 3, name="second")
    weights, after = (np.eye(32, dtype="f4")[:, None, None] for _ in range(2))
    weights[0, 0, 0, 0], after[0, 0, 0, 0] = 150, 0
    x = n.conv(n.conv(x, 32, weights=weights, name="spike"), 32, weights=after, name="last")
    return *n.save(folder, x, count=20), PLAIN


def speedup(run, outcome, files):
    source = run(*files, "solver=none", "quantize.layer_params=[{pattern:'.',dtype:float32}]")
    return source.result["latency"]["predicted_ms"] / outcome.result["latency"]["predicted_ms"]


def test_the_default_leaves_8_bits_for_float_activations_and_keeps_small_weights(run, tmp_path):
    files = convolutions(tmp_path)
    outcome = run(*files)
    layers = outcome.result["layers"]
    assert outcome.sqnr >= 20 and speedup(run, outcome, files) > 2
    assert {layers["spike"], layers["last"]} <= {"dynamic8", "weights8"}
    assert {layers["first"], layers["second"]} <= {"int8", "dynamic8"}


@pytest.mark.parametrize(("goal", "mode"), [(55, "weights16"), (100, "float32")])
def test_weights_grow_only_as_the_goal_needs(run, tmp_path, goal, mode):
    outcome = run(*convolutions(tmp_path), f"solver.min_sqnr_db={goal}")
    assert outcome.sqnr >= goal and outcome.result["layers"]["first"] == mode


@pytest.mark.parametrize("solver", ["solver=sensitivity", "solver=bisection"])
def test_a_speedup_is_a_budget(run, tmp_path, solver):
    files = *convolutions(tmp_path), "dump.min_sqnr_db=null"
    loose, tight = (run(*files, solver, f"solver.min_speedup={x}") for x in (0.9, 2.5))
    assert speedup(run, tight, files) >= 2.5 and loose.sqnr > tight.sqnr
    with pytest.raises(UserError, match="cannot be met") as refusal:
        run(*files, solver, "solver.min_speedup=50")
    reachable = re.search(r"(\d+\.\d+)", str(refusal.value))[1]
    assert speedup(run, run(*files, solver, f"solver.min_speedup={reachable}"), files) > 2.5


@pytest.mark.parametrize("other", ["target=circle", "quantize.allow_float=false"])
def test_a_speedup_needs_times(run, tmp_path, other):
    with pytest.raises(UserError, match="min_speedup needs times"):
        run(*classifier(tmp_path), other, "solver.min_speedup=2")


@pytest.mark.parametrize("solver", ["none", "bisection", "sensitivity"])
@pytest.mark.parametrize("level", ["dynamic4", "dynamic8", "weights8", "weights16"])
def test_a_mode_works_as_a_level_and_as_a_layer_setting(run, tmp_path, solver, level):
    files = *classifier(tmp_path), f"solver={solver}", "dump.min_sqnr_db=null"
    goal = ["solver.min_sqnr_db=5"] * (solver != "none")
    for setting in (
        f"solver.levels=[{level}]",
        f"quantize.layer_params=[{{name:logits,dtype:{level}}}]",
    ):
        assert run(*files, *goal, setting).result["layers"]["logits"] == level


@pytest.mark.parametrize("level", ["dynamic4", "weights8"])
def test_such_a_mode_gets_calibrated_rounding(run, tmp_path, level):
    n = Net()
    rows = n.normal(200, 1, 4) @ n.normal(4, 64) + 1
    files = *n.save(tmp_path, n.dense(n.input(1, 64), 32), x0=rows), f"solver.levels=[{level}]"
    files = *files, "dump.min_sqnr_db=null"
    assert run(*files, "solver=none").sqnr > run(*files, "solver=none", PLAIN).sqnr + 6


def test_a_profile_steers_the_solver(run, tmp_path):
    files = convolutions(tmp_path)
    rows = yaml.safe_load((run(*files, "job=profile").directory / "cost_table.yaml").read_text())
    heavy = "CONV_2D 1x24x24x32 32x3x3x32 -> 1x24x24x32"
    assert rows[heavy].keys() >= {8, 16, 32, "dynamic8"} and min(rows[heavy].values()) > 0
    rows[heavy] |= {8: 1e6, "dynamic8": 1e6}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(rows))
    layers = run(*files, f"solver.cost_table={tmp_path / 'mine.yaml'}").result["layers"]
    assert layers["first"] == layers["second"] == "weights8"


def test_a_search_has_no_gates_and_its_layer_file_repeats_it(run, tmp_path):
    n, sizes = Net(), np.float32([30, *[1] * 15])
    x = n.conv(n.input(1, 8, 8, 4), 16, weights=n.normal(16, 1, 1, 4) * sizes[:, None, None, None])
    x = n.conv(n.map("HARD_SWISH", x), 16, weights=n.normal(16, 3, 3, 16) / sizes)
    files = n.save(tmp_path, x)
    solved = run(*files, "solver.min_sqnr_db=30")
    assert "HARD_SWISH" in codes(solved.model)
    assert "HARD_SWISH" not in codes(run(*files, "solver=none").model)
    again = run(*files, "solver=none", f"quantize.quant_config={final(solved)}")
    assert again.path.read_bytes() == solved.path.read_bytes()


def test_the_time_is_recorded_unless_that_is_turned_off(run, tmp_path):
    latency = run(*classifier(tmp_path)).result["latency"]
    assert latency["speedup"] == pytest.approx(latency["float_ms"] / latency["ms"])
    assert "latency" not in run(*classifier(tmp_path), "dump.latency=false").result
    assert "latency" not in run(*classifier(tmp_path), "experiment=npu").result
