"""Runs whole processes, and measures their time and memory. Linux only."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.corpus import ROOT


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    anonymous_bytes: int
    """The peak of the resident memory that is mapped from no file, sampled every 20 ms."""
    directory: Path

    @property
    def result(self) -> dict[str, Any]:
        return dict(json.loads((self.directory / "result.json").read_text()))

    @property
    def model(self) -> Path:
        return self.directory / str(self.result["model"]["file"])


def measure(command: Sequence[object], directory: Path, **variables: str) -> Measured:
    peaks, done = {"VmHWM": 0, "RssAnon": 0}, threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            with suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                for key, size in re.findall(r"(VmHWM|RssAnon):\s*(\d+)", status):
                    peaks[key] = max(peaks[key], 1024 * int(size))

    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=directory,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    threading.Thread(target=watch).start()
    output, _ = process.communicate()
    seconds = time.perf_counter() - started
    done.set()
    if process.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{output[-2000:]}")
    return Measured(seconds, peaks["VmHWM"], peaks["RssAnon"], directory)


def ours(
    folder: Path, *arguments: str, cache: Path | None = None, python: Path | str = sys.executable
) -> Measured:
    """`python -m pipeline`, with an empty cache unless one is given."""
    directory = Path(tempfile.mkdtemp(dir=folder))
    key = "hydra.sweep.dir" if "-m" in arguments else "hydra.run.dir"
    command = python, "-m", "pipeline", *arguments, f"{key}={directory}"
    cache = cache or directory / "cache"
    return measure(command, directory, PYTHONPATH=str(ROOT), XDG_CACHE_HOME=str(cache))


def side_by_side(runs: Sequence[Callable[[], Measured]], rounds: int) -> list[Measured]:
    """Each one's median run. They take turns, so that a busy moment hits all alike."""
    found = [[run() for run in runs] for _ in range(rounds)]
    return [sorted(own, key=lambda m: m.seconds)[rounds // 2] for own in zip(*found, strict=True)]
