import itertools
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from pipeline.compose.loader import compose_config
from pipeline.formats.flatbuffer.reader import read_model
from pipeline.run.runner import execute
from tests.support.shared import ROOT


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@dataclass
class Outcome:
    directory: Path

    @property
    def result(self):
        return json.loads((self.directory / "result.json").read_text())

    @property
    def path(self):
        return self.directory / self.result["model"]["file"]

    @property
    def model(self):
        return read_model(self.path)

    @property
    def sqnr(self):
        return self.result["error"]["worst_output_sqnr_db"]


@pytest.fixture
def run(tmp_path):
    """Runs the pipeline in this process, on overrides as users type them."""
    numbers = itertools.count()

    def run(*overrides):
        directory = tmp_path / f"run{next(numbers)}"
        directory.mkdir()
        execute(compose_config(["dump.report=false", *overrides]), directory)
        return Outcome(directory)

    return run


@pytest.fixture
def cli(tmp_path):
    """Runs `python -m pipeline` in the test's own folder."""

    def cli(*arguments, **options):
        return subprocess.run(
            [sys.executable, "-m", "pipeline", *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
            check=False,
            **options,
        )

    return cli
