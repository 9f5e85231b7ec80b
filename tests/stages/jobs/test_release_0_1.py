"""What release 0.1 stored still works: its run directories, and users' copies of its files.

tests/data/run-0.1 is that release's run of `tests.support.nets.classifier` with `SETTINGS`, with
its paths made relative.
"""

import json
import shutil

import pytest

from pipeline.compose.loader import compose_config, compose_file
from pipeline.errors import UserError
from pipeline.run.record import read_record
from pipeline.run.runner import execute, resolve
from tests.support.shared import ROOT

STORED = ROOT / "tests/data/run-0.1"
RECORD = json.loads((STORED / "result.json").read_text())
SETTINGS = (
    "model.path=inputs/net.tflite",
    "data.path=inputs/net.npz",
    "target=circle",
    "dump.report=false",
    "cache.enabled=false",
)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "old"))


def assert_same_figures(record):
    """The bytes may differ between processors."""
    assert record["error"]["mae"] == pytest.approx(RECORD["error"]["mae"], rel=0.25)
    assert record["model"]["bytes"] == pytest.approx(RECORD["model"]["bytes"], rel=0.05)
    assert record["layers"] == RECORD["layers"]


def test_diff_shows_only_the_new_defaults(run):
    after = run(*SETTINGS, "quantize.portable=false").directory
    outcome = run("job=diff", "job.before_path=.", f"job.after_path={after}")
    keys = {key for key in outcome.result["diff"]["keys"] if not key.startswith("rewrite.")}
    assert keys == {"dump.latency", "quantize.follow_metadata", "refine.gates"}
    assert outcome.result["diff"]["layers"] == {}
    assert "different samples" not in (outcome.directory / "diff.md").read_text()


def test_reproduce_makes_the_model_again(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record = run("job=reproduce", "job.run_path=old", "job.strict=false").result
    assert not any("has changed" in note for note in record["notes"])
    assert_same_figures(record)


def test_a_rerun_replaces_the_files_of_the_run_and_no_others(tmp_path):
    old = tmp_path / "old"
    theirs = ["pareto.json", "huffman.circle", "solver/Front_9.mpq.json", "model_data.h"]
    mine = ["model_data.c", "solver/notes.txt"]
    (old / "solver").mkdir()
    for name in (*theirs, *mine):
        (old / name).write_text("/* Written by circle-quant. */" if name in theirs else "mine")
    execute(compose_config([*SETTINGS, "experiment=fast"]), old)
    assert not any((old / name).exists() for name in theirs)
    assert all((old / name).exists() for name in (*mine, "inputs/net.tflite", "model.circle"))


def test_a_stored_config_runs_as_an_experiment_file(tmp_path):
    config = compose_file(STORED / ".hydra/config.yaml")
    assert_same_figures(execute(config, tmp_path / "new").record)


def test_a_stored_config_runs_as_the_root_config(cli, tmp_path):
    shutil.copytree(STORED / "inputs", tmp_path / "inputs")
    done = cli("--config-path", "old/.hydra", "hydra.run.dir=new")
    assert done.returncode == 0, done.stderr
    assert_same_figures(json.loads((tmp_path / "new/result.json").read_text()))


def data_free(name):
    return (
        "defaults:\n  - _without_data\n_target_: stages.quantize.direct.Direct\n"
        f"algorithm: {name}\nselected: {{{name}: true}}\n"
    )


WITHOUT_DATA = """# @package _global_
defaults:
  - override /solver: none
calibrate: {enabled: false}
propagate: {enabled: false}
refine: {enabled: false}
solver: {enabled: false}
quantize:
  solver: ${solver}
"""
DATA_FREE = (
    "ConvertToFakeQuantizedModel",
    "CopyQuantParam",
    "ForceQuantParam",
    "QuantizeDequantizeWeights",
    "QuantizeWeights",
)
# These are the bundled files that have changed since, less their comments.
COPIES = {
    **{f"quantize={name}": data_free(name) for name in DATA_FREE},
    "quantize=Requantize": data_free("Requantize") + "input_model_dtype: int8\n",
    "quantize=QuantizeWithMinMax": "_target_: stages.quantize.minmax.QuantizeWithMinMax\n"
    "algorithm: QuantizeWithMinMax\nselected: {QuantizeWithMinMax: true}\n",
    **{
        f"target={name}": f"_target_: stages.load.target.SelectTarget\nname: {name}\n"
        for name in ("auto", "circle", "litert", "onert")
    },
    "job=check": "_target_: stages.dump.review.check.Check\nstages: [job]\npaths: []\n"
    "require_files: null\n",
    "job=diff": "_target_: stages.dump.review.diff.Diff\nstages: [job]\nbefore_path: null\n"
    "after_path: null\nkeys_only: false\n",
    "job=evaluate": "# @package _global_\njob:\n  _target_: stages.dump.review.evaluate.Evaluate\n"
    "  stages: [load, data, job]\n  quantized_path: null\n  layer_samples: 32\n"
    "data: {holdout: 0}\n",
    "job=operators": "_target_: stages.dump.operators.ListOperators\nstages: [load, job]\n"
    "codes: true\nnames: true\nall_graphs: false\n",
    "job=reproduce": "_target_: stages.dump.review.reproduce.Reproduce\nstages: [job]\n"
    "run_path: null\ninputs_path: null\nstrict: true\n",
}


@pytest.mark.parametrize("choice", COPIES)
def test_a_copy_of_a_bundled_file_gives_todays_config(choice, tmp_path):
    expected = resolve(compose_config([choice]))
    expected["job"].pop("trust_code", None)  # Without the key, its class has the same default.
    files = {choice.replace("=", "/"): COPIES[choice], "quantize/_without_data": WITHOUT_DATA}
    for name, text in files.items():
        path = tmp_path / f"old/conf/{name}.yaml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    found = resolve(compose_config([choice]))
    if not found["refine"]["enabled"]:  # A stage that does not run may have any class.
        found["refine"]["_target_"] = expected["refine"]["_target_"]
    assert found == expected


def test_a_key_that_only_repeated_another_is_refused(run, tmp_path):
    (tmp_path / "old/conf/experiment").mkdir(parents=True)
    (tmp_path / "old/conf/experiment/mine.yaml").write_text("quantize: {levels: [8]}")
    for override in ("quantize.levels=[8]", "+quantize.levels=[8]", "experiment=mine"):
        with pytest.raises(UserError, match=r"no key quantize\.levels"):
            run(override)


def test_a_record_of_format_1_took_its_outputs_as_plain(run):
    assert read_record(STORED, "")["task"] == [{"output": "scores", "kind": "plain"}]
    after = run(*SETTINGS, "model.outputs={scores:values}").directory
    text = run("job=diff", "job.before_path=.", f"job.after_path={after}").directory / "diff.md"
    assert "judged as other kinds" in text.read_text()
