import json
import math
import signal
import sys
from functools import partial

import pytest

from pipeline.report.figures import costs_that_vary, front
from pipeline.report.sweep_table import Job, Table
from tests.support.sweeps import FAULTY, rows_of, write_stage

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="jobs are forked on Linux only")
CALLBACK = """
from hydra.experimental.callback import Callback

class Objectives(Callback):
    def on_job_end(self, config, job_return, **_):
        with open("objectives.txt", "a") as file:
            print(job_return.return_value, file=file)
"""


def test_a_sweep_has_a_row_for_each_run(cli, tmp_path):
    sweep = "solver=bisection", "-m", "solver.qerror_ratio=0.1,1", "refine=none"
    done = cli(*sweep, "hydra.sweep.dir=my sweep (1)")
    assert done.returncode == 0, done.stderr
    folder = tmp_path / "my sweep (1)"
    rows = rows_of(folder)
    assert [row["solver.qerror_ratio"] for row in rows] == ["0.1", "1"]
    for row in rows:
        record = json.loads((folder / row["directory"] / "result.json").read_text())
        assert float(row["mae"]) == record["error"]["mae"]
        assert int(row["bytes"]) == record["model"]["bytes"]
        assert (row["status"], row["front"]) == ("ok", "true")
        assert f"{record['error']['mae']:.4g}" in done.stdout
    assert "2 of 2 runs passed" in (folder / "report.html").read_text()


@on_linux
def test_each_kind_of_failure_is_a_row_and_the_others_go_on(cli, tmp_path):
    write_stage(tmp_path)
    done = cli(*FAULTY, "probe.fault=refused,bug,exit,kill,none")
    assert done.returncode == 1
    assert "Traceback" not in done.stdout + done.stderr
    *failed, last = rows_of(tmp_path / "out")
    for row, reason in zip(failed, ["refused", "ZeroDivision", "SystemExit", "died"], strict=True):
        assert (row["status"], row["mae"], row["front"]) == ("failed", "", "false")
        assert reason in row["reason"]
    assert last["status"] == "ok"
    assert "Traceback" in (tmp_path / "out/1/circle-quant.log").read_text()


def test_a_job_that_does_not_compose_is_a_row(cli, tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/broken.yaml").write_text("path: [a")
    values = "model=nope,broken,demo", "calibrate.moving_avg_batch=x,2"
    assert cli("-m", "experiment=fast", *values, "hydra.sweep.dir=out").returncode == 1
    reasons = [row["reason"] for row in rows_of(tmp_path / "out")]
    assert "no model=nope" in reasons[1]
    assert "broken.yaml" in reasons[3]
    assert "moving_avg_batch" in reasons[4]
    assert reasons[5] == ""


def test_the_objective_is_the_error_and_a_failure_is_the_worst(cli, tmp_path):
    write_stage(tmp_path)
    (tmp_path / "watch.py").write_text(CALLBACK)
    cli(*FAULTY, "probe.fault=none,refused", "+hydra.callbacks.own._target_=watch.Objectives")
    found = list(map(float, (tmp_path / "objectives.txt").read_text().split()))
    assert found == [float(rows_of(tmp_path / "out")[0]["mae"]), math.inf]


@on_linux
def test_an_interrupted_sweep_keeps_its_rows(cli, tmp_path):
    write_stage(tmp_path)
    # A shell's background job inherits a SIGINT that is ignored.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    done = cli(*FAULTY, "probe.fault=none,interrupt,none", timeout=120, preexec_fn=listen)
    assert done.returncode == 130
    assert [row["status"] for row in rows_of(tmp_path / "out")] == ["ok"]


def test_an_experiment_file_sweeps_and_earlier_runs_stay_out(cli, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/grid.yaml").write_text(
        "hydra: {mode: MULTIRUN, sweeper: {params: {calibrate: 'minmax,percentile'}}}"
    )
    (tmp_path / "out/7").mkdir(parents=True)
    (tmp_path / "out/7/result.json").write_text('{"format_version": 1, "status": "ok"}')
    done = cli("experiment=grid", "solver=none", "refine=none", "seed=1,2", "hydra.sweep.dir=out")
    assert done.returncode == 0, done.stderr
    assert [row["calibrate"] for row in rows_of(tmp_path / "out")] == [
        *["minmax"] * 2,
        *["percentile"] * 2,
    ]


def table_of(folder, *runs):
    jobs = []
    for number, (override, record) in enumerate(runs):
        jobs.append(Job(number, [override], folder / str(number)))
        jobs[-1].directory.mkdir()
        text = json.dumps({"format_version": 1, "status": "ok", **record})
        (jobs[-1].directory / "result.json").write_text(text)
    return Table(folder, jobs)


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    texts = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =A1"]
    runs = [(f"name='{text}'", {"status": "failed", "reason": text}) for text in texts]
    negative = "name=-5", {"error": {"mae": 1, "worst_output_sqnr_db": -3.5}}
    table_of(tmp_path, *runs, negative).write_csv()
    *rows, last = rows_of(tmp_path)
    assert [(row["name"], row["reason"]) for row in rows] == [(f"'{t}", f"'{t}") for t in texts]
    assert (last["name"], last["worst_output_sqnr_db"]) == ("-5", "-3.5")


def test_each_model_has_its_own_front(tmp_path):
    runs = [
        (f"seed={mae}", {"source": {"path": model}, "error": {"mae": mae}})
        for model, mae in [("a", 1), ("a", 2), ("b", 30), ("b", 20)]
    ]
    assert [row.on_front for row in table_of(tmp_path, *runs).rows] == [True, False, False, True]


def test_the_front_keeps_ties_and_drops_the_beaten():
    pairs = [(3, 1), (1, 5), (2, 5), (1, 6), (3, 1), (0, math.nan), (4, 2)]
    points = [{"weight_bytes": cost, "mae": mae, "wide_mac_share": 0} for cost, mae in pairs]
    assert costs_that_vary(points) == ["weight_bytes"]
    assert front(points, "weight_bytes") == [1, 0, 4]
