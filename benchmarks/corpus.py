"""The model corpus, its judge and the peers' figures, in `shared` beside the checkout."""

import importlib
import json
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"


def _module(name: str) -> ModuleType:
    if not SHARED.is_dir():
        sys.exit(f"This benchmark needs the corpus in {SHARED}.")
    sys.path += [
        path for folder in ("tools", "corpus") if (path := str(SHARED / folder)) not in sys.path
    ]
    return importlib.import_module(name)


def names() -> list[str]:
    return list(_module("load").NAMES)


def model_path(name: str) -> Path:
    return SHARED / "corpus" / name / "model.tflite"


def samples_path(name: str, folder: Path, count: int | None = None) -> Path:
    """The calibration split as an .npz file, cut or nearly repeated to `count` samples."""
    path = folder / f"{name}_{count or 'all'}.npz"
    if not path.exists():
        inputs, _ = _module("load").load(name, "calibration")
        picks = np.arange(count or len(inputs[0])) % len(inputs[0])
        arrays = [values[picks] for values in inputs]
        if arrays[0].dtype.kind == "f":  # Exact copies would count once.
            arrays[0].T[...] *= 1 - 1e-3 * (np.arange(len(picks)) // len(inputs[0]))
        np.savez(path, **{f"input_{i}": values for i, values in enumerate(arrays)})
    return path


def overrides(name: str, folder: Path, count: int | None = None) -> list[str]:
    return [f"model.path={model_path(name)}", f"data.path={samples_path(name, folder, count)}"]


def judged(name: str, quantized: Path, split: str = "test") -> dict[str, float]:
    """The independent judge's figures for a quantized file."""
    judge, (inputs, labels) = _module("judge"), _module("load").load(name, split)
    labels = None if name in judge.NOT_CLASSIFIERS else labels
    return dict(judge.judge(model_path(name), quantized, inputs, labels, xnnpack=True))


@dataclass(frozen=True)
class Case:
    """A float model with its calibration file and its test inputs."""

    name: str
    model: Path
    samples: Path
    test: list[Any]

    @staticmethod
    def named(name: str, folder: Path) -> "Case":
        test, _ = _module("load").load(name, "test")
        return Case(name, model_path(name), samples_path(name, folder), test)

    @staticmethod
    def beside(model: Path) -> "Case":
        """For NAME.tflite, from NAME_calibration.npz and NAME_test.npz."""
        samples, test = (model.with_name(f"{model.stem}_{x}.npz") for x in ("calibration", "test"))
        with np.load(test) as arrays:
            return Case(model.stem, model, samples, list(arrays.values()))

    def judged(self, quantized: Path) -> dict[str, float]:
        return dict(_module("judge").judge(self.model, quantized, self.test, None, xnnpack=True))

    def sqnr_db(self, quantized: Path) -> float:
        return self.judged(quantized)["worst_output_sqnr_db"]

    def milliseconds(self, files: list[Path]) -> list[float]:
        return list(_module("latency").milliseconds(files, [values[0] for values in self.test]))


@cache
def baselines() -> dict[tuple[str, str], dict[str, Any]]:
    """By model and peer; only where the peer gave a model."""
    rows = map(json.loads, (SHARED / "baselines.jsonl").read_text().splitlines())
    return {(row["model"], row["peer"]): row for row in rows if "mae" in row}
