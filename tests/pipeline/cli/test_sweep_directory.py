"""A sweep's directory holds one sweep, and each row is its own job's."""

import sys

import pytest

from pipeline.run.ledger import NAME
from tests.support.sweeps import FAULTY, rows_of, write_stage


@pytest.fixture(autouse=True)
def out(tmp_path):
    write_stage(tmp_path)
    return tmp_path / "out"


@pytest.mark.skipif(sys.platform != "linux", reason="jobs are forked on Linux only")
def test_a_terminated_sweep_keeps_its_rows(cli, out):
    done = cli(*FAULTY, "probe.fault=none,terminate,none", timeout=120)
    assert done.returncode == 143 and "Traceback" not in done.stderr
    assert [row["status"] for row in rows_of(out)] == ["ok"]


def test_no_job_takes_anothers_folder(cli, out):
    assert cli(*FAULTY, "seed=1,2", "hydra.sweep.subdir=same").returncode == 1
    first, second = rows_of(out)
    assert (first["status"], second["status"], second["mae"]) == ("ok", "failed", "")
    assert "hydra.sweep.subdir" in second["reason"]
    assert "seed=1" in (out / "same/.hydra/overrides.yaml").read_text()


@pytest.mark.parametrize("ledgers", [True, False])
def test_a_shorter_sweep_leaves_no_earlier_job(cli, out, ledgers):
    cli(*FAULTY, "probe.fault=none,refused,none")
    (out / "1/notes.txt").write_text("mine")
    for path in [] if ledgers else list(out.rglob(NAME)):
        path.unlink()
    done = cli(*FAULTY, "seed=1")
    assert done.returncode == 0, done.stderr
    assert not (out / "2").exists()
    assert [path.name for path in (out / "1").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", ["summary.csv", "report.html", "0/result.json"])
def test_a_sweep_replaces_no_file_of_the_users(cli, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    done = cli(*FAULTY, "seed=1")
    assert done.returncode == 1 and "no run wrote" in done.stdout + done.stderr
    assert (out / name).read_text() == "mine"
