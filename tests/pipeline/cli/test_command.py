import re
import shlex

import pytest

from pipeline.compose.loader import CONF, compose_config


def test_help_names_every_job_and_its_examples_compose(cli, tmp_path, monkeypatch):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/foo.yaml").write_text("path: net.tflite")
    page = cli("--help").stdout
    assert "model: demo, foo" in page
    for job in {path.stem for path in CONF.glob("job/*.yaml")} - {"quantize"}:
        assert f"job={job}" in page
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"^  python -m pipeline(.*)", page, re.MULTILINE)
    assert len(examples) > 10
    for example in examples:
        words = [word for word in shlex.split(example, comments=True) if "=" in word]
        compose_config([word.split(",")[0] for word in words if not word.startswith("hydra/")])
    config = compose_config([])
    for group, key in re.findall(r"^  (?!hydra)(\w+)\.(\w+)  ", page, re.MULTILINE):
        assert key in config[group]


def test_a_flag_may_stand_between_overrides(cli):
    shown = cli("seed=7", "--cfg", "job", "threads=3").stdout
    assert "seed: 7" in shown
    assert "threads: 3" in shown


def test_a_config_dir_and_chdir_work(cli, tmp_path):
    (tmp_path / "more/experiment").mkdir(parents=True)
    (tmp_path / "more/experiment/own.yaml").write_text(
        "# @package _global_\ntarget: {name: litert}"
    )
    plain = "solver=none", "refine=none", "hydra.job.chdir=true", "hydra.run.dir=out"
    assert cli("experiment=own", "--config-dir", "more", *plain).returncode == 0
    assert (tmp_path / "out/model.tflite").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=broken"], "broken.yaml"),
        (["hydra.run.dir=file/out"], "Cannot write to file/out"),
        (["-m", "seed=1,2", "hydra.sweep.dir=file"], "Set hydra.sweep.dir"),
        (["seed=1,2"], "--multirun"),
        (["--config-dir", "nope"], "no folder"),
        (["model.path=nope.tflite"], "nope.tflite"),
    ],
)
def test_a_users_fault_is_a_message(cli, tmp_path, arguments, message):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/broken.yaml").write_text("path: [a")
    (tmp_path / "file").touch()
    done = cli(*arguments)
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
