"""A run directory from someone else is data."""

import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from pipeline.errors import UserError
from tests.support.shared import ROOT

DIFF = "job=diff", "job.before_path=theirs", f"job.after_path={ROOT}/tests/data/run-0.1"
REPRODUCE = "job=reproduce", "job.run_path=theirs", "job.strict=false"
GONE = object()


@pytest.fixture(autouse=True)
def theirs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(ROOT / "tests/data/run-0.1", "theirs")
    Path("their_code.py").write_text("open('ran', 'w').close()")


def change(place, value):
    path = Path("theirs/result.json")
    record, (*parents, key) = json.loads(path.read_text()), place.split("/")
    reduce(getitem, parents, record)[key] = value
    if value is GONE:
        del reduce(getitem, parents, record)[key]
    path.write_text(json.dumps(record))


@pytest.mark.parametrize("text", ["${oc.env:PRIVATE}", r"\\${oc.env:PRIVATE}", "${${oc.env:KEY}}"])
def test_no_job_reads_the_environment_for_it(text, run, monkeypatch):
    monkeypatch.setenv("PRIVATE", "hunter2")
    change("config/calibrate/mode", text)
    markdown = (run(*DIFF).directory / "diff.md").read_text()
    assert "env" in markdown and "hunter2" not in markdown
    with pytest.raises(UserError, match=r"oc\.env") as raised:
        run(*REPRODUCE)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("dump/_target_", "their_code.Dump"),
        ("own", {"_target_": "their_code.Stage"}),
        ("own", {"_target_": "pipeline.__main__.Stage"}),
        ("own", {"_target_": "stages.load.data.LoadData", "path": "their_code:samples"}),
        ("job", {"_target_": "stages.jobs.reproduce.Reproduce", "stages": ["job"]}),
        ("data/validation_path", "their_code.py:samples"),
        ("solver/metric", "their_code.metric"),
    ],
)
def test_reproduce_runs_none_of_its_code(place, value, run):
    change(f"config/{place}", value)
    with pytest.raises(UserError, match=r"job\.trust_code=true"):
        run(*REPRODUCE)
    assert not Path("ran").exists()


def test_an_input_cannot_stand_in_for_code(run):
    shutil.copy("their_code.py", "x.py")
    Path("x.py:samples").touch()
    change("config/data/format", "callable")
    change("inputs/data.path", {"path": "x.py:samples", "sha256": ""})
    with pytest.raises(UserError, match=r"job\.trust_code=true"):
        run(*REPRODUCE)


def test_the_user_can_allow_its_code(run):
    change("config/data/validation_path", "their_code.py:samples")
    with pytest.raises(UserError, match="no function 'samples'"):
        run(*REPRODUCE, "job.trust_code=true")
    assert Path("ran").exists()


def test_a_record_without_inputs_compares_but_does_not_reproduce(run):
    change("inputs", GONE)
    assert run(*DIFF).result["status"] == "ok"
    with pytest.raises(UserError, match="has no 'inputs'"):
        run(*REPRODUCE)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("inputs", []),
        ("inputs/data.path/sha256", GONE),
        ("model", 7),
        ("error/mae", "small"),
        ("config/load", 7),
        ("config/seed", "${nowhere}"),
        ("config/seed", "${seed}"),
        ("config/seed", json.loads("[" * 200 + "]" * 200)),
    ],
)
def test_a_damaged_record_is_a_message(place, value, run):
    change(place, value)
    for job in (DIFF, REPRODUCE):
        with pytest.raises(UserError):
            run(*job)


def test_its_text_does_not_control_the_terminal(cli):
    change("inputs/model.path", {"path": "gone\x1b[2J", "sha256": ""})
    done = cli(*REPRODUCE)
    assert r"gone\x1b[2J" in done.stderr and "\x1b" not in done.stdout + done.stderr
