"""Installs the project as users do, with its declared dependencies alone."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.shared import ROOT

pytestmark = pytest.mark.skipif(
    not (shutil.which("uv") and shutil.which("git")), reason="needs uv and git"
)
# Read before a test moves XDG_CACHE_HOME, so that uv finds what it has downloaded.
INSTALLING = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}


def call(*command, cwd, env=INSTALLING):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_in_an_empty_directory(origin, tmp_path):
    project, venv, empty = (tmp_path / name for name in ("project", "venv", "empty"))
    for name in ("conf", "pipeline", "stages"):
        shutil.copytree(ROOT / name, project / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if origin == "wheel":
        call("uv", "build", cwd=project)  # By way of the source distribution.
        [requirement] = project.glob("dist/*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "all"]):
            call("git", *identity, *arguments, cwd=project)
        requirement = f"git+{project.as_uri()}"
    call("uv", "venv", "--python", sys.executable, venv, cwd=tmp_path)
    call("uv", "pip", "install", "--python", venv, requirement, cwd=tmp_path)
    shutil.rmtree(project)
    empty.mkdir()

    plain = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    output = call(venv / "bin/circle-quant", cwd=empty, env=plain)

    [model] = empty.glob("outputs/*/model.circle")
    result = json.loads((model.parent / "result.json").read_text())
    assert str(model) in output
    assert result["inputs"]["model.path"]["path"].startswith(str(venv))
    assert result["error"]["top1"] > 0.8
    assert not list(venv.glob("lib/*/site-packages/conf"))
