"""Configs as users type and save them."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline.compose.loader import CONF, DEMO, as_typed, compose_config
from pipeline.errors import UserError
from pipeline.run.runner import execute, resolve
from tests.support.nets import classifier
from tests.support.shared import ROOT


@pytest.fixture
def conf(tmp_path, monkeypatch):
    """Writes a file of the working directory's conf folder."""
    monkeypatch.chdir(tmp_path)

    def conf(name, content):
        path = tmp_path / "conf" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())

    return conf


def refusal(tmp_path, *overrides):
    with pytest.raises(UserError) as caught:
        execute(compose_config(overrides), tmp_path / "run")
    if (tmp_path / "run").exists():
        result = json.loads((tmp_path / "run/result.json").read_text())
        assert "calibrate" not in result.get("stage_seconds", {})
    assert len(str(caught.value).splitlines()) <= 4
    return str(caught.value)


MISSPELT = [
    ("quantize.granularty", "layer", "granularity"),
    ("quantize.granularity", "chanel", "channel"),
    ("quantize.output_model_dtype", "uint9", "uint8"),
    ("quantize.input_type", "flot", "float32"),
    ("calibrate.mode", "percentil", "moving_average"),
    ("solver.qerror_ration", "0.5", "qerror_ratio"),
    ("solver.qerror_ratio", "half", "solver.qerror_ratio"),
    ("solver.qerror_ratio", "1.5", "0 to 1"),
    ("solver.side", "frnt", "back"),
    ("solver.levels", "[8,12]", "16"),
    ("dump.recorded", "perhaps", "dump.recorded"),
    ("cache.max_bytes", "1GB", "cache.max_bytes"),
    ("cache.max_bytes", "-1", "0 or more"),
    ("model.pth", "net.tflite", "path"),
    ("job.stages", "[load,dat]", "data"),
    ("quantise.granularity", "layer", "quantize"),
    ("threads", "many", "positive"),
    ("seed", "x", "seed"),
]


@pytest.mark.parametrize(("key", "value", "hint"), MISSPELT)
def test_a_misspelt_key_or_value_fails_before_any_work(conf, tmp_path, key, value, hint):
    assert hint in refusal(tmp_path, f"{key}={value}")
    conf("experiment/bad.yaml", key.replace(".", ":\n  ") + f": {value}\n")
    assert hint in refusal(tmp_path, "experiment=bad")


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("solver=bisect", "bisection"),
        ("quantize=MinMax", "QuantizeWithMinMax"),
        ("model=missing", "conf/model/missing.yaml"),
        ("experiment=mcu", "microcontroller"),
        ("+solver.depth=3", "qerror_ratio"),
        ("solver._target_=nowhere.Solver", "nowhere"),
        ("solver._target_=pathlib.Path", "Stage"),
        ("net.tflite", "model.path="),
        ("model=net.tflite", "model.path="),
        ("model=models/net.tflite", "model.path="),
        ("experiment=conf/experiment/mine.yaml", "experiment=NAME"),
        ("solver.qerror_ratio=0.1,0.5", "--multirun"),
        ("~cache", "cache"),
        ("~solver", "solution"),
    ],
)
def test_a_wrong_override_names_what_is_allowed(tmp_path, override, hint):
    assert hint in refusal(tmp_path, override)


@pytest.mark.parametrize(
    ("content", "hints"),
    [
        ("solver:\n\tside: front\n", ["bad.yaml", "line 2"]),
        ("seed: 1\nseed: 2\n", ["bad.yaml", "duplicate key seed"]),
        ("- seed\n", ["bad.yaml", "list"]),
        ("seed: 1\n".encode("utf-16"), ["bad.yaml", "UTF-8"]),
        ("solver: bisection\n", ["override /solver: bisection"]),
        ("target: litert\n", ["override /target: litert"]),
        ("solver.side: front\n", ["solver.side", "under"]),
        ("defaults:\n  - override /solver: bisect\n", ["bisection"]),
        ("defaults:\n  - solver: bisection\n", ["override /solver: bisection"]),
        (
            "defaults:\n  - override /quantize: [QuantizeWithMinMax, Requantize]\n",
            ["quantize=QuantizeWithMinMax quantize.then=[Requantize]"],
        ),
        ("solver:\n  levels: 8\n", ["solver.levels is 8", "[8]"]),
        ("seed: ${sead}\n", ["seed", "sead"]),
    ],
)
def test_a_broken_file_is_explained(conf, tmp_path, content, hints):
    conf("experiment/bad.yaml", content)
    message = refusal(tmp_path, "experiment=bad")
    assert all(hint in message for hint in hints), message


def test_the_command_line_shows_no_traceback(conf, cli):
    conf("experiment/tab.yaml", "solver:\n\tside: front\n")
    for override, hint in (("solver.side=frnt", "front"), ("experiment=tab", "tab.yaml")):
        done = cli(override)
        assert done.returncode != 0
        assert hint in done.stderr
        assert "Traceback" not in done.stderr


EXPERIMENT = """# @package _global_
defaults:
  - override /target: litert
quantize:
  granularity: layer
"""


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + EXPERIMENT,
        EXPERIMENT.replace("\n", "\r\n"),
        EXPERIMENT.replace("layer", "Layer"),
        EXPERIMENT.partition("\n")[2],
        "# Für das Telefon\n" + EXPERIMENT,
        "---\n" + EXPERIMENT.rstrip(),
    ],
)
def test_a_file_as_editors_save_it_gives_the_same_config(conf, saved):
    conf("experiment/clean.yaml", EXPERIMENT)
    conf("experiment/saved.yaml", saved)
    clean, found = (resolve(compose_config([f"experiment={n}"])) for n in ("clean", "saved"))
    assert found == clean
    assert found["target"]["_target_"].endswith(".LiteRT")
    assert found["quantize"]["granularity"] == "layer"


def test_an_edited_copy_of_a_bundled_file_wins(conf, cli):
    conf("experiment/npu.yaml", (CONF / "experiment/npu.yaml").read_text() + "seed: 77\n")
    conf("config.yaml", "of_another_app: true\n")
    assert compose_config(["experiment=npu"]).seed == 77
    assert "seed: 77" in cli("experiment=npu", "--cfg", "job").stdout


def test_a_model_file_in_the_checkouts_own_conf_folder(conf, run, tmp_path, monkeypatch):
    shutil.copytree(CONF, tmp_path / "conf")
    monkeypatch.setattr("pipeline.compose.loader.CONF", tmp_path / "conf")
    classifier(tmp_path)
    conf("model/foo.yaml", "path: net.tflite\ndata: net.npz\n")
    assert run("model=foo", "experiment=fast").path.name == "model.tflite"


@pytest.mark.parametrize("chdir", ["false", "true"])
def test_paths_in_a_users_files_start_at_the_working_directory(conf, cli, tmp_path, chdir):
    classifier(tmp_path)
    (tmp_path / "layers.json").write_text('{"layers": [{"name": "stem", "dtype": "int16"}]}')
    conf("model/foo.yaml", "path: net.tflite\ndata: net.npz\n")
    conf("experiment/mine.yaml", "defaults:\n  - fast\nquantize:\n  quant_config: layers.json\n")
    done = cli("model=foo", "experiment=mine", f"hydra.job.chdir={chdir}")
    assert done.returncode == 0, done.stderr
    [result] = tmp_path.glob("outputs/*/result.json")
    assert json.loads(result.read_text())["layers"]["stem"].startswith("int16")


def test_another_model_never_keeps_the_demos_data(conf, run, tmp_path):
    shutil.copy(DEMO / "model.circle", tmp_path)
    conf("model/bare.yaml", "path: model.circle\n")
    conf("experiment/bare.yaml", "model:\n  path: model.circle\n")
    assert compose_config([]).data.path == str(DEMO / "samples.npz")
    for override in ("model.path=model.circle", "model=bare", "experiment=bare"):
        assert compose_config([override]).data.path is None
    with pytest.raises(UserError, match=r"data\.path"):
        run("model.path=model.circle")


def test_a_models_file_can_hold_data_keys(conf):
    conf("model/foo.yaml", "path: a.tflite\ndata:\n  path: pics\n  mean: [1, 2]\n  std: ${seed}\n")
    found = resolve(compose_config(["model=foo", "seed=3"]))
    assert found["model"].items() >= {"path": "a.tflite", "data": "pics"}.items()
    assert [found["data"][key] for key in ("path", "mean", "std")] == ["pics", [1, 2], 3]
    assert compose_config(["model=foo", "data.path=other"]).data.path == "other"


def test_a_list_needs_no_brackets():
    for typed, levels in (("8", [8]), ("8,16", [8, 16]), ("[8,16]", [8, 16]), ("null", None)):
        assert resolve(compose_config([f"solver.levels={typed}"]))["solver"]["levels"] == levels
    assert compose_config(["quantize.scales=1e-3"]).quantize.scales == [0.001]
    assert as_typed("solver.levels=8,16,null", sweep=True) == "solver.levels=[8],[16],null"


def test_a_failed_run_shows_its_notes(cli):
    done = cli("experiment=fast", "data=random", "dump.min_sqnr_db=200", "dump.report=false")
    assert done.returncode == 1
    assert "random noise" in done.stdout


AWKWARD = [
    "my net (1)",
    "a[0]{b}",
    "a,b",
    "it's",
    'say "x"',
    "lr=0.1",
    "모델é",
    "a\\b",
    "#1: *",
]


@pytest.mark.parametrize("name", [*AWKWARD, "1e3", "null"])
def test_a_path_works_as_typed(conf, run, tmp_path, name):
    (tmp_path / name).mkdir()
    classifier(tmp_path / name)
    outcome = run(f"model.path={name}/net.tflite", f"data.path={name}/net.npz", "experiment=fast")
    assert outcome.result["inputs"]["data.path"]["path"] == str(tmp_path / name / "net.npz")
    assert run("job=reproduce", f"job.run_path={outcome.directory}").result["status"] == "ok"


def test_awkward_paths_on_the_command_line(cli, tmp_path):
    name = " ".join(AWKWARD)
    (tmp_path / name).mkdir()
    done = cli(*classifier(tmp_path / name), "experiment=fast", "hydra.run.dir=my run (é), [1]")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "my run (é), [1]/model.tflite").exists()


def test_an_override_means_the_same_whatever_files_exist(conf, tmp_path):
    (tmp_path / "a,b").touch()
    assert as_typed("model.path=a,b", sweep=True) == "model.path='a','b'"
    assert compose_config(["job=check", "job.paths=['a,b']"]).job.paths == ["a,b"]
    assert compose_config([r"model.path=\${x}/net.tflite"]).model.path == "${x}/net.tflite"


def test_an_algorithms_file_may_build_on_another(conf):
    conf("quantize/mine.yaml", "defaults:\n  - QuantizeWithMinMax\nweight_bits: 4\n")
    assert compose_config(["quantize=mine"]).quantize.weight_bits == 4


def test_one_module_alone_uses_hydras_internals():
    files = [path for name in ("pipeline", "stages") for path in (ROOT / name).rglob("*.py")]
    users = [path for path in files if "hydra._internal" in path.read_text("utf-8")]
    assert users == [ROOT / "pipeline/compose/hydra_adapter.py"]


def test_a_quoted_path_is_still_hydras(conf):
    assert compose_config(["model.path='my net.tflite'"]).model.path == "my net.tflite"


def test_runs_started_together_get_their_own_directories(cli, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        assert [d.returncode for d in pool.map(cli, ["experiment=fast"] * 3)] == [0] * 3
    models = [path.read_bytes() for path in tmp_path.glob("outputs/*/model.circle")]
    assert len(models) == 3
    assert len(set(models)) == 1
