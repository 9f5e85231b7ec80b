"""One run: its directory, its record and its view of the cache."""

import hashlib
import json
import logging
import platform
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import ai_edge_litert
import hydra
import numpy as np

import pipeline
from pipeline.cache import Arrays, Cache
from pipeline.files import sha256, write_text

FORMAT_VERSION = 1
log = logging.getLogger("circle-quant")


def versions() -> dict[str, str]:
    modules = {"circle-quant": pipeline, "litert": ai_edge_litert, "numpy": np, "hydra": hydra}
    found = {name: module.__version__ for name, module in modules.items()}
    return {**found, "python": platform.python_version()}


@cache
def _code() -> list[object]:
    """Whatever changes results without changing the config: the source, libraries and machine."""
    root = Path(pipeline.__file__).parent.parent
    sources = sorted(
        path for name in ("pipeline", "stages") for path in (root / name).rglob("*.py")
    )
    return [sha256(*sources), versions(), platform.machine()]


class Key:
    """A hash of its parts, which waits for the hashes of files only when it is read."""

    def __init__(self, *parts: object) -> None:
        self.parts = list(parts)

    def __str__(self) -> str:
        parts = [part.result() if isinstance(part, Future) else part for part in self.parts]
        return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


class Run:
    """What a stage gets beside its artifacts."""

    def __init__(self, directory: Path, cache: Cache) -> None:
        self.directory, self.cache = directory, cache
        self.record: dict[str, Any] = {"format_version": FORMAT_VERSION, "status": "failed"}
        """The content of result.json. Stages add to it."""
        self.notes: list[str] = []
        self.needs_key = self.stage_key = Key()
        """Of the running stage: its inputs, and those with its own config."""
        self._inputs: dict[str, tuple[str, Future[str]]] = {}
        self._hasher = ThreadPoolExecutor(1)

    def note(self, text: str) -> None:
        """Something that the user should know, for the summary and result.json."""
        if text not in self.notes:
            self.notes.append(text)

    def reads(self, key: str, path: Path, *files: Path) -> None:
        """Declare the input of a config key: the file `path`, or the `files` that it stands for."""
        if key not in self._inputs:
            self._inputs[key] = str(path.resolve()), self._hasher.submit(sha256, *files or [path])
        self.stage_key.parts += key, self._inputs[key][1]

    def memo(self, compute: Callable[[], Arrays], *parts: object, shared: bool = False) -> Arrays:
        """Cache a step of the running stage. A `shared` one does not read the stage's config."""
        base = self.needs_key if shared else self.stage_key
        return self.cache.memo(lambda: str(Key(_code(), base, *parts)), compute)

    def write(self, name: str, text: str) -> None:
        write_text(self.directory / name, text)

    def finish(self) -> None:
        inputs = {
            key: {"path": path, "sha256": digest.result()}
            for key, (path, digest) in self._inputs.items()
            if not digest.exception()
        }
        self._hasher.shutdown()
        self.record |= {"notes": self.notes, "inputs": inputs, "versions": versions()}
        self.record["cache"] = {"hits": self.cache.hits, "misses": self.cache.misses}
        self.write("result.json", json.dumps(self.record, indent=2, default=str) + "\n")
        self.cache.trim()
