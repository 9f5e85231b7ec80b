"""A run directory holds one run's files, and a run destroys no others."""

import json
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from pipeline import quantize
from pipeline.compose.loader import compose_config
from pipeline.errors import UserError
from pipeline.run.ledger import NAME
from pipeline.run.runner import execute
from pipeline.stage import Stage
from tests.support.nets import classifier
from tests.support.sweeps import write_stage

FAST = "experiment=fast"
EVERYTHING = (
    *("target=circle", "refine=none", "solver.qerror_ratio=0.5", "dump.c_array=true"),
    *("dump.enable_huffman_code=true", "dump.recorded=true", "dump.visq=MSE"),
)
OUT = Path("out")


@pytest.fixture(autouse=True)
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return classifier(tmp_path)


def into(folder, *overrides):
    return execute(compose_config(overrides), Path(folder))


def contents(folder=OUT):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def shown(folder=OUT):
    return {path.name for path in folder.glob("[!.]*")}


def record(folder=OUT):
    return json.loads((folder / "result.json").read_text())


@pytest.mark.parametrize(
    "name", ["model.tflite", "report.html", "result.json", ".hydra/config.yaml"]
)
def test_a_users_file_stops_the_run_before_it_writes(name, net, cli):
    (OUT / name).parent.mkdir(parents=True)
    (OUT / name).write_text("mine")
    done = cli(*net, FAST, "hydra.run.dir=out")
    assert done.returncode == 1 and f"{name}, which no run wrote" in done.stderr
    with pytest.raises(UserError, match="no run wrote"):
        quantize("net.tflite", np.load("net.npz")["x0"], directory=OUT)
    assert contents() == {name: b"mine"}


def test_a_users_other_files_stay_and_are_never_replaced(net):
    OUT.mkdir()
    (OUT / "model_data.h").write_text("mine")
    for _ in range(2):
        into(OUT, *net, FAST)
    with pytest.raises(UserError, match=r"model_data\.h, which no run wrote"):
        into(OUT, *net, FAST, "dump.c_array=true")
    assert (OUT / "model_data.h").read_text() == "mine"
    assert not shown() & {"model.tflite", "model_data.c"}


def test_a_result_that_the_user_changed_is_the_users(net):
    into(OUT, *net, FAST)
    with (OUT / "model.tflite").open("ab") as file:
        file.write(b"my labels")
    before = contents()
    with pytest.raises(UserError, match="changed since"):
        into(OUT, *net, FAST)
    assert contents() == before


@pytest.mark.parametrize("ledger", [True, False])
def test_a_rerun_leaves_nothing_of_the_earlier_run(net, ledger):
    into(OUT, *net, *EVERYTHING)
    assert shown() > {"model_data.c", "huffman.circle", "pareto.json", "solver", "recorded.circle"}
    if not ledger:
        (OUT / NAME).unlink()
    OUT.rename("moved")
    for folder in ("moved", "fresh"):
        into(folder, *net, FAST)
    assert contents(Path("moved")).keys() == contents(Path("fresh")).keys()
    with pytest.raises(UserError, match="holdout"):
        into("moved", *net, "data.holdout=7")
    assert shown(Path("moved")) == {"result.json"}


def test_a_killed_rerun_leaves_no_model_and_says_so(net, cli, tmp_path):
    write_stage(tmp_path)
    into(OUT, *net, FAST, "dump.c_array=true")
    done = cli(*net, FAST, "+probe=own", "probe.fault=kill", "hydra.run.dir=out")
    assert done.returncode == -signal.SIGKILL
    assert shown() == {"result.json", "circle-quant.log"}
    assert record()["status"] == "failed" and "killed" in record()["reason"]
    assert into(OUT, *net, FAST).record["status"] == "ok"


@pytest.mark.parametrize(
    "job",
    [
        "job=reproduce job.run_path=out",
        "job=evaluate job.quantized_path=out/model.tflite",
        "job=diff job.before_path=out job.after_path=out",
        "quantize=Requantize model.path=out/model.tflite",
        "-m hydra.sweep.dir=out job=evaluate job.quantized_path=net.tflite,out/model.tflite",
    ],
)
def test_a_job_aimed_at_the_directory_that_it_reads_changes_nothing(job, net, cli):
    quantize("net.tflite", "net.npz", config=[FAST], directory=OUT)
    before = contents()
    done = cli(*job.split(), "hydra.run.dir=out")
    assert done.returncode == 1 and "which it reads as" in done.stderr
    assert contents() == before


def test_the_api_replaces_its_saved_arguments_and_keeps_those_that_it_reads():
    images = np.load("net.npz")["x0"]
    options = {"config": [FAST], "directory": OUT}
    first = quantize(Path("net.tflite").read_bytes(), images, validation=images, **options).model
    with pytest.raises(UserError, match="arrays of numbers"):
        quantize("net.tflite", {"x0": [None]}, **options)
    assert (OUT / "model.tflite").read_bytes() == first
    quantize("out/inputs/model.tflite", images, **options)
    assert shown(OUT / "inputs") == {"model.tflite", "samples.npz"}
    quantize("net.tflite", "net.npz", **options)
    assert "inputs" not in shown()


def test_a_diffs_runs_go_with_it_and_the_cache_stays(net):
    Path("a.yaml").write_text("defaults: [fast]\ncache: {dir: out/cache}\n")
    into(OUT, "job=diff", "job.before_path=a.yaml", "job.after_path=a.yaml")
    into(OUT, *net, "job=operators")
    assert shown() == {"cache", "operators.txt", "result.json"} and shown(OUT / "cache")


def test_a_ledger_reaches_nothing_outside_its_directory(net, tmp_path):
    into("other", *net, FAST)
    before = contents(Path("other"))
    OUT.mkdir()
    (OUT / "link").symlink_to(tmp_path / "other")
    names = "../other", "link", str(tmp_path / "other")
    lines = [["file", f"{n}/result.json", ""] for n in names] + [["run", n, "0"] for n in names]
    (OUT / NAME).write_text("\n".join([*map(json.dumps, lines), "7", '["file", "cut']))
    into(OUT, *net, FAST)
    assert contents(Path("other")) == before


@dataclass
class Meanwhile(Stage):
    """Does what another program might do during a run."""

    needs = makes = ("data",)

    def run(self, run, data):
        self.act()
        return {"data": data}


MEANWHILE = f"+own._target_={__name__}.Meanwhile"


def test_two_runs_do_not_share_a_directory(net, cli, monkeypatch):
    others = []
    act = staticmethod(lambda: others.append(cli(FAST, "hydra.run.dir=out")))
    monkeypatch.setattr(Meanwhile, "act", act, raising=False)
    into(OUT, *net, FAST, MEANWHILE)
    assert "Another run is using" in others[0].stderr


@pytest.mark.parametrize("name", ["net.tflite", "net.npz"])
def test_an_input_that_is_rewritten_fails_the_run(name, net, monkeypatch):
    def act():
        with Path(name).open("ab") as file:
            file.write(b"\0")

    monkeypatch.setattr(Meanwhile, "act", staticmethod(act), raising=False)
    with pytest.raises(UserError, match=f"changed during the run: .*{name}"):
        into(OUT, *net, FAST, MEANWHILE, "dump.c_array=true")
    assert not shown() & {"model.tflite", "model_data.c", "report.html"}
    assert record()["status"] == "failed" and "model" not in record()


CUTTING = """
from pipeline.formats.flatbuffer import reader
from pipeline.stage import Stage

reader.MOST_HELD_BYTES = {held}

class Cut(Stage):
    needs = makes = ("model",)

    def run(self, run, model):
        open("net.tflite", "wb").close()
        return dict(model=model)
"""


@pytest.mark.parametrize("held", [0, 2**26])
def test_a_model_that_is_cut_short_is_no_bus_error(held, net, cli):
    Path("cutting.py").write_text(CUTTING.format(held=held))
    done = cli(*net, FAST, "+own._target_=cutting.Cut", "hydra.run.dir=out")
    assert done.returncode == 1 and "model.path changed during the run" in done.stderr
