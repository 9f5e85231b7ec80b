"""job=import: onecc's files as experiments."""

import json
import shutil

import pytest

from pipeline.errors import UserError
from pipeline.graph import Format
from tests.support.nets import classifier

PATHS = "input_path=net.circle\noutput_path=net.q.circle\ninput_data=net.npz\n"
LAYER = "experiment=one quantize.granularity=layer"


@pytest.fixture
def imported(run, tmp_path, monkeypatch):
    """Imports a text, installs what it gives, and returns the experiments' names and the run."""
    monkeypatch.chdir(tmp_path)
    classifier(tmp_path, file_format=Format.circle)
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "q.json").write_text(json.dumps({"default_granularity": "channel"}))

    def imported(text, name="net.cfg"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        outcome = run("job=import", f"job.path={name}")
        files = sorted(outcome.directory.glob("*.yaml"))
        for path in files:
            shutil.copy(path, tmp_path / "conf/experiment")
        return [f"experiment={path.stem}" for path in files]

    return imported


@pytest.mark.parametrize(
    ("options", "overrides"),
    [
        ("", LAYER),
        (
            "granularity=channel\nquantized_dtype=int16 ; wide",
            "experiment=one quantize.output_model_dtype=int16",
        ),
        ("quant_config=q.json", "experiment=one"),
        (
            "mode=moving_average\nmoving_avg_batch=4",
            f"{LAYER} calibrate=moving_average calibrate.moving_avg_batch=4",
        ),
        (
            "min_percentile=5\ninput_type=float32",
            f"{LAYER} calibrate.min_percentile=5 quantize.input_type=float32",
        ),
        ("TF-style_maxpool=True", f"{LAYER} quantize.TF_style_maxpool=true"),
        (
            "ampq=True\nbisection_type=i16_back\nampq_qerror_ratio=0.3\ngranularity=channel",
            "experiment=one solver=bisection solver.side=back solver.qerror_ratio=0.3",
        ),
    ],
)
def test_the_experiment_gives_the_same_model(imported, run, options, overrides):
    [experiment] = imported(f"[onecc]\none-quantize=True\n[one-quantize]\n{PATHS}{options}\n")
    expected = run("model.path=net.circle", "data.path=net.npz", *overrides.split())
    assert run(experiment).path.read_bytes() == expected.path.read_bytes()


def test_what_is_not_carried_over_is_named(imported, capsys):
    options = "generate_profile_data=True\ngranularty=channel\nscale=2\nsave_min_max=False\n"
    head = "\ufeff[onecc]\none-optimize=True\none-quantize=True\n[one-optimize]\n[one-quantize]\n"
    imported((head + PATHS + options).replace("\n", "\r\n"))
    printed = capsys.readouterr().out
    for name in ("one-optimize", "output_path", "generate_profile_data", "granularty", "scale"):
        assert f"{name} is not carried over" in printed
    assert "granularity" in printed and "save_min_max=False is taken as true" in printed


def test_a_workflow_gives_a_file_for_each_quantize_step(imported, run, tmp_path):
    (tmp_path / "first.cfg").write_text(f"[onecc]\none-quantize=True\n[one-quantize]\n{PATHS}")
    commands = {"input_path": "net.q.circle", "force_quantparam": "True", "tensor_name": "stem"}
    commands |= {"scale": "0.25", "zero_point": "3"}
    workflow = {
        "workflows": ["a", "b"],
        "a": {"cfg-reference": {"path": "first.cfg"}},
        "b": {"steps": ["force"], "force": {"one-cmd": "one-quantize", "commands": commands}},
    }
    first, second = imported(json.dumps(workflow), "net.workflow.json")
    shutil.copy(run(first).path, "net.q.circle")
    [grid] = [tensor.grid for tensor in run(second).model.tensors if tensor.name == "stem"]
    assert (grid.scale[0], grid.zero_point[0]) == (0.25, 3)


def test_a_path_stays_text(imported, run, tmp_path):
    shutil.copy("net.circle", "${oc.env:HOME} ü.circle")
    [experiment] = imported("[one-quantize]\ninput_path=${oc.env:HOME} ü.circle\n")
    assert run(experiment).result["source"]["path"] == "${oc.env:HOME} ü.circle"


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("[one-optimize]\n", "a.cfg", "no one-quantize step. It has one-optimize"),
        ("input_path=x", "a.cfg", "no valid .cfg"),
        ("[one-quantize]\ninput_data=x", "a.cfg", "lack input_path"),
        (f"[one-quantize]\n{PATHS}granularity=row", "a.cfg", "granularity is 'row': use layer or"),
        (f"[one-quantize]\n{PATHS}min_percentile=1,5", "a.cfg", "min_percentile is '1,5'"),
        (f"[one-quantize]\n{PATHS}quant_config=gone.json", "a.cfg", "gone.json"),
        ("[one-quantize]".encode("utf-16"), "a.cfg", "not UTF-8"),
        ("{", "a.json", "not valid JSON"),
        ('{"workflows": ["a"]}', "a.json", "lacks the key 'a'"),
        ("[]", "a.json", "no onecc workflow"),
    ],
)
def test_bad_files_are_explained(imported, text, name, message):
    with pytest.raises(UserError, match=message):
        imported(text, name)
