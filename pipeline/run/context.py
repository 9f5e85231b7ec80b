"""Holds the state of one run: its directory, its record and its view of the cache."""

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
from pipeline.config import CacheConfig
from pipeline.errors import UserError
from pipeline.run.cache import Arrays, Cache
from pipeline.run.directory import MODELS
from pipeline.run.inputs import Input
from pipeline.run.ledger import Ledger
from pipeline.run.record import FORMAT_VERSION, write_record
from pipeline.util.files import sha256, write_text

_C_SOURCES = "model_data.c", "model_data.h", "model_ops.h", "model_test.h"
_DEPLOYABLE = (*MODELS, "firmware.tflite", "model_vela.tflite", *_C_SOURCES, "huffman.circle")
log = logging.getLogger("circle-quant")


def versions() -> dict[str, str]:
    modules = {"circle-quant": pipeline, "litert": ai_edge_litert, "numpy": np, "hydra": hydra}
    libraries = {name: module.__version__ for name, module in modules.items()}
    return {**libraries, "python": platform.python_version()}


@cache
def _code() -> list[object]:
    """List what changes results without changing the config: the code, libraries and machine."""
    root = Path(pipeline.__file__).parent.parent
    files = sorted(path for name in ("pipeline", "stages") for path in (root / name).rglob("*.py"))
    # Kernels for different instruction sets round differently.
    processor = platform.machine(), np.show_config("dicts").get("SIMD Extensions")
    return [sha256(*files), versions(), processor]


class Key:
    """A cache key hashes its parts, and waits for the hashes of files only when it is read."""

    def __init__(self, *parts: object, known: bool = True) -> None:
        self.parts = list(parts)
        """A running stage may add to these parts."""
        self.known: bool = known and all(part.known for part in parts if isinstance(part, Key))
        """This says whether the parts cover all that the result depends on."""
        self._hashed = -1, ""

    def __str__(self) -> str:
        if self._hashed[0] != len(self.parts):
            parts = [part.result() if isinstance(part, Future) else part for part in self.parts]
            text = json.dumps(parts, default=str)
            self._hashed = len(parts), hashlib.sha256(text.encode()).hexdigest()
        return self._hashed[1]


class Run:
    """A stage gets the run beside its artifacts, for notes, files, result.json and the cache."""

    def __init__(self, directory: Path, cache: Cache | None = None) -> None:
        self.directory = directory.absolute()
        self.cache = cache or Cache(CacheConfig(enabled=False))
        self.record: dict[str, Any] = {"format_version": FORMAT_VERSION, "status": "failed"}
        """This becomes result.json. Stages add to it, and pass nothing to each other in it."""
        self.config: dict[str, Any] = {}
        """This is the run's whole config, for the jobs that start other runs."""
        self.notes: list[str] = []
        self.needs_key = self.stage_key = Key()
        """The first covers the running stage's artifacts, and the second its config too."""
        self.on_input: Callable[[str, Path, str], None] | None = None
        """This is called with the config key, the path and the hash of each input."""
        self._inputs: dict[str, tuple[Input, Future[str]]] = {}
        self._hasher = ThreadPoolExecutor(1)

    def note(self, text: str) -> None:
        """Tell the user something, in the summary and in result.json."""
        if text not in self.notes:
            self.notes.append(text)

    def reads(self, key: str, path: Path, *files: Path, travels: bool = True) -> None:
        """Declare the input of a config key: the file `path`, or the `files` that it stands for.

        Declare it before reading it: the run fails if it changes after this call. A small file
        that `travels`, and is no model or data set, is copied to the run directory.
        """
        if key not in self._inputs:
            given = Input(path, files)
            self._inputs[key] = given, self._hasher.submit(given.digest)
            if self.on_input:
                self.on_input(key, path, self._inputs[key][1].result())
            given.keep(key, self.directory, travels and not key.startswith(("model.", "data.")))
        self.depends_on(key, self._inputs[key][1])

    def depends_on(self, *parts: object) -> None:
        """Declare, for the cache, something else that the running stage's result depends on."""
        self.stage_key.parts += parts

    def memo(self, compute: Callable[[], Arrays], *parts: object, shared: bool = False) -> Arrays:
        """Cache a step of the running stage. A `shared` one does not read the stage's config."""
        key = Key(self.needs_key if shared else self.stage_key, *parts)
        return self.cache.memo(lambda: str(Key(_code(), key)) if key.known else None, compute)

    def write(self, name: str, text: str) -> None:
        write_text(self.directory / name, text)

    def check_inputs(self) -> None:
        """Fail if an input has changed, as the result may then be of neither version."""
        for key, (given, _) in self._inputs.items():
            if given.changed():
                self.cache.take_back()
                self.withdraw()
                raise UserError(f"{key} changed during the run: {given.path}. Run again.")

    def withdraw(self) -> None:
        """Take back the model that this run wrote, with the report that presents it."""
        if self.record.pop("model", None):
            self._remove(*_DEPLOYABLE, "report.html")

    def _remove(self, *names: str) -> None:
        ledger = Ledger(self.directory)
        for path in ledger.files(*(ledger.directory / name for name in names)):
            path.unlink()

    def finish(self) -> None:
        inputs = {}
        for key, (given, digest) in self._inputs.items():
            if not digest.exception():
                inputs[key] = {"path": str(given.path), "sha256": digest.result()}
                inputs[key] |= {"copy": given.copy} if given.copy else {}
        self._hasher.shutdown()
        self.record |= {"notes": self.notes, "inputs": inputs, "versions": versions()}
        self.record["cache"] = {"hits": self.cache.hits, "misses": self.cache.misses}
        if self.record["status"] != "ok" and "model" not in self.record:
            self._remove(*_DEPLOYABLE)  # The dump stage may have failed after it wrote some.
        write_record(self.directory, self.record)
        self.cache.trim()
