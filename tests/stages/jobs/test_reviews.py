"""The check, diff and reproduce jobs."""

import html
import json
import re
import shutil

import numpy as np
import pytest
from markdown_it import MarkdownIt

from pipeline.compose.loader import CONF
from pipeline.errors import UserError
from tests.support.nets import Net, classifier

FAST = "experiment=fast"
WIDE_STEM = "quantize.layer_params=[{name:stem,dtype:int16}]"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_check_passes_the_bundled_experiments_without_running_them(run, tmp_path):
    outcome = run("job=check", f"job.paths={CONF / 'experiment'}")
    assert len(outcome.result["check"]) == len(list(CONF.glob("experiment/*.yaml")))
    assert [path.name for path in outcome.directory.glob("[!.]*")] == ["result.json"]
    assert not (tmp_path / "cache").exists()


def test_check_lists_the_faults_of_every_file_and_stage(cli, tmp_path):
    classifier(tmp_path)
    np.savez(tmp_path / "wrong.npz", x0=np.zeros((4, 1, 8, 8, 3), np.float32))
    files = {
        "conf/model/foo.yaml": "path: net.tflite\ndata: net.npz\n",
        "conf/model/broken.yaml": "path: wrong.npz\n",
        "conf/experiment/good.yaml": "quantize: {layer_params: [{name: sum, dtype: int16}]}\n",
        "conf/experiment/key.yaml": "quantize: {granularty: layer}\n",
        "conf/experiment/team/two.yaml": "solver: {qerror_ratio: 7}\ndata: {holdout: 2}\n",
        "conf/experiment/layer.yaml": "quantize: {layer_params: [{name: summ, dtype: int16}]}\n",
        "conf/experiment/_fragment.yaml": "seed: 1\n",
        "conf/own/stage.yaml": "_target_: nowhere.Stage\n",
    }
    write(tmp_path, files)
    done = cli("job=check", "job.paths=conf", "model=foo")
    assert done.returncode != 0
    assert re.findall(r"ok +(\S+)", done.stdout) == [
        "conf/experiment/good.yaml",
        "conf/model/foo.yaml",
    ]
    for fault in ("key.yaml.*granularity", "two.yaml.*qerror_ratio", "two.yaml.*holdout"):
        assert re.search(fault, done.stderr)
    for fault in ("layer.yaml.*'sum'", "broken.yaml.*not a Circle", "stage.yaml.*nowhere"):
        assert re.search(fault, done.stderr)
    assert "Traceback" not in done.stderr


def test_check_without_the_models_still_checks_the_rest(run, tmp_path):
    absent = "model: {path: absent.tflite}\n"
    write(tmp_path, {"a (1).yaml": absent, "b.yaml": absent + "solver: {levels: [5]}\n"})
    found = run("job=check", "job.paths=a (1).yaml").result["check"]
    assert found == {"a (1).yaml": {"faults": [], "absent": ["absent.tflite"]}}
    with pytest.raises(UserError, match=r"1 fault.\nb.yaml: solver.levels.*litert"):
        run("job=check", "job.paths=a (1).yaml,b.yaml")
    with pytest.raises(UserError, match=r"no file absent\.tflite"):
        run("job=check", "job.paths=a (1).yaml", "job.require_files=true")
    with pytest.raises(UserError, match=r"Cannot read the config .*c\.yaml"):
        run("job=check", "job.paths=c.yaml")


def test_check_of_the_command_line(run):
    assert run("job=check", WIDE_STEM).result["status"] == "ok"
    with pytest.raises(UserError, match=r"(?s)2 faults.*holdout.*No layer is named 'stm'"):
        run("job=check", WIDE_STEM.replace("stem", "stm"), "data.holdout=3")
    with pytest.raises(UserError, match=r"no file absent\.tflite"):
        run("job=check", "model.path=absent.tflite")


def diff(run, before, after, *more):
    outcome = run("job=diff", f"job.before_path={before}", f"job.after_path={after}", *more)
    return (outcome.directory / "diff.md").read_text(), outcome.result["diff"]


def test_diff_of_two_runs(run, tmp_path):
    net = *classifier(tmp_path), FAST
    old, new = run(*net), run(*net, WIDE_STEM)
    text, found = diff(run, old.directory, new.directory)
    assert list(found["keys"]) == ["quantize.layer_params"]
    assert found["layers"] == {"stem": [o.result["layers"]["stem"] for o in (old, new)]}
    sizes = [outcome.path.stat().st_size for outcome in (old, new)]
    assert f"| {sizes[0]:,} | {sizes[1]:,} | {sizes[1] - sizes[0]:+,} " in text
    assert f"| MAE | {old.result['error']['mae']:.4g} | {new.result['error']['mae']:.4g} |" in text
    assert "different samples" not in text
    same, _ = diff(run, old.directory, old.directory)
    assert "No key changed" in same
    assert "byte for byte" in same


def test_diff_says_when_the_figures_do_not_compare(run, tmp_path):
    old, new = run(*classifier(tmp_path), FAST), run(*classifier(tmp_path, count=30), FAST)
    text, found = diff(run, old.directory, new.directory)
    assert found["keys"] == {}
    assert "The content of `data.path` differs" in text
    assert "different samples" in text


def test_diff_of_two_files_runs_them_and_prints_only_markdown(cli, tmp_path):
    wide = "quantize: {layer_params: [{name: sum, dtype: int16}]}\n"
    fast = "defaults: [fast]\n"
    write(tmp_path, {"old.yml": fast, "conf/experiment/new.yaml": fast + wide})
    sides = "job.before_path=old.yml", "job.after_path=conf/experiment/new.yaml"
    done = cli("job=diff", *sides, *classifier(tmp_path), "hydra.run.dir=out")
    assert done.stdout == (tmp_path / "out/diff.md").read_text(), done.stderr
    assert "| `sum` | `int8` |" in done.stdout
    assert (tmp_path / "out/after/model.tflite").exists()


def test_diff_reports_a_failed_side_and_can_run_nothing(run, tmp_path):
    write(tmp_path, {"a.yaml": "defaults: [fast]\n", "b.yaml": "dump: {min_sqnr_db: 150}\n"})
    text, found = diff(run, "a.yaml", "b.yaml")
    assert "**The run after failed:**" in text
    assert found["keys"]["dump.min_sqnr_db"] == [10, 150]
    text, keys_only = diff(run, "a.yaml", "b.yaml", "job.keys_only=true")
    assert keys_only["keys"] == found["keys"]
    assert "MAE" not in text


@pytest.mark.parametrize(
    "name", ["a|b", "<img src=x>", "`x` @all [a](b)", "a\\|*b*_c_", "@all [a](b) &amp; **c**"]
)
def test_diff_keeps_a_layers_name_as_text(run, tmp_path, name):
    net = Net()
    overrides = *net.save(tmp_path, net.dense(net.input(1, 8), 4, name=name)), FAST
    old, new = run(*overrides), run(*overrides, "quantize.output_model_dtype=int16")
    page = MarkdownIt().enable("table").render(diff(run, old.directory, new.directory)[0])
    cells = re.findall("<td><code>([^<]*)</code></td>", page.partition("Layers")[2])
    assert list(map(html.unescape, cells)) == [name, "int8", new.result["layers"][name]]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["job=diff"], "job.before_path and job.after_path"),
        (["job=diff", "job.before_path=.", "job.after_path=gone"], "there is no gone"),
        (["job=diff", "job.before_path=.", "job.after_path=."], "not a run directory"),
        (["job=reproduce"], "job.run_path"),
        (["job=reproduce", "job.run_path=."], "not a run directory"),
    ],
)
def test_a_job_names_what_it_lacks(run, overrides, message):
    with pytest.raises(UserError, match=message):
        run(*overrides)


def test_a_moved_run_directory_alone_reproduces_its_model(run, cli, tmp_path, monkeypatch):
    home = tmp_path / "home"
    files = {
        "conf/model/foo.yaml": "path: net.tflite\ndata: net.npz\n",
        "conf/experiment/mine.yaml": "quantize: {quant_config: '${oc.env:LAYERS}'}\nseed: 5\n",
        "layers.json": '{"layers": [{"name": "stem", "dtype": "int16"}]}',
    }
    write(home, files)
    classifier(home)
    with monkeypatch.context() as patch:
        patch.chdir(home)
        patch.setenv("LAYERS", "layers.json")
        first = run("model=foo", "experiment=mine", "solver=bisection")
    content = first.path.read_bytes()
    shutil.rmtree(home / "conf")
    (home / "layers.json").unlink()
    shutil.move(first.directory, tmp_path / "kept")
    done = cli("job=reproduce", "job.run_path=kept", "cache.enabled=false", "hydra.run.dir=again")
    assert "byte for byte" in done.stdout, done.stderr
    assert (tmp_path / "again/model.tflite").read_bytes() == content

    shutil.move(home, tmp_path / "elsewhere")
    with pytest.raises(UserError, match=r"model.path was .*net.tflite.*job.inputs_path"):
        run("job=reproduce", "job.run_path=again")
    moved = run("job=reproduce", "job.run_path=again", "job.inputs_path=elsewhere")
    assert moved.path.read_bytes() == content


def test_reproduce_says_that_an_input_has_changed(run, tmp_path):
    again = "job=reproduce", f"job.run_path={run(*classifier(tmp_path), FAST).directory}"
    classifier(tmp_path, count=20)
    with pytest.raises(UserError, match=r"data.path has changed.*net.npz"):
        run(*again)
    result = run(*again, "job.strict=false").result
    assert "data.path has changed" in result["notes"][0]
    assert not result["reproduced"]["identical"]


def test_reproduce_follows_a_function_and_a_folder_from_elsewhere(run, tmp_path, monkeypatch):
    model, _ = classifier(tmp_path)
    code = "import numpy as np\ndef samples():\n    return np.load('net.npz')['x0']\n"
    write(tmp_path, {"mine.py": code, "folder/.keep": ""})
    for index, sample in enumerate(np.load("net.npz")["x0"][:12]):
        np.save(f"folder/{index}.npy", sample)
    runs = [run(model, f"data.path={path}", FAST) for path in ("mine.py:samples", "folder")]
    monkeypatch.chdir(tmp_path / "cache")
    again = "job=reproduce", "job.trust_code=true"
    for first in runs:
        assert run(*again, f"job.run_path={first.directory}").result["status"] == "ok"
    classifier(tmp_path, count=20)
    (tmp_path / "folder/0.npy").rename(tmp_path / "folder/00.npy")
    for first in runs:
        with pytest.raises(UserError, match=r"data\.path ha(s|ve) changed"):
            run(*again, f"job.run_path={first.directory}")


def test_reproduce_names_the_versions_if_the_model_differs(run, tmp_path):
    first = run(FAST)
    record = first.result
    record["model"]["sha256"], record["versions"]["numpy"] = "0" * 64, "0.9"
    (first.directory / "result.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"model differs.*numpy 0\.9"):
        run("job=reproduce", f"job.run_path={first.directory}")
    assert list(tmp_path.glob("run*/model.circle")) == [first.path]
