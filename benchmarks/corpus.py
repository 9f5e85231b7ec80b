"""The benchmarks' models.

The corpus, its judge and the peers' figures lie in `shared` beside the checkout. The public models
lie in the folder that BENCHMARK_MODELS names, into which benchmarks/export.py writes them.
"""

import importlib
import json
import os
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from pipeline.engine.latency import least_seconds

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
MODELS = Path(os.environ.get("BENCHMARK_MODELS", ROOT / "outputs/models")).absolute()
MEDIAPIPE = (
    "face_landmark",
    "hand_landmark_lite",
    "palm_detection_lite",
    "iris_landmark",
    "hand_recrop",
    "face_detection_full_range_sparse",
)
LARGE = "resnet50", "distilbert", "minilm"


def public(pattern: str) -> Path:
    found = sorted(MODELS.glob(pattern))
    return found[0] if found else sys.exit(f"{MODELS} has no {pattern}. See docs/benchmarks.md.")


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
    def public(name: str, suffix: str = ".tflite") -> "Case":
        samples, test = (public(f"{name}_{x}.npz") for x in ("calibration", "test"))
        with np.load(test) as arrays:
            return Case(name, public(name + suffix), samples, list(arrays.values()))

    @property
    def keys(self) -> tuple[str, str]:
        return f"model.path={self.model}", f"data.path={self.samples}"

    def outputs(self, path: Path) -> list[Any]:
        """Each output on all the test samples, as LiteRT computes a .tflite file."""
        interpreter = self._loaded(path)
        rows = []
        for sample in zip(*self.test, strict=True):
            for entry, values in zip(interpreter.get_input_details(), sample, strict=True):
                interpreter.set_tensor(entry["index"], _stored(entry, values))
            interpreter.invoke()
            rows.append([_real(x, interpreter) for x in interpreter.get_output_details()])
        return [np.array(column, np.float64) for column in zip(*rows, strict=True)]

    @cached_property
    def exact(self) -> list[Any]:
        return self.outputs(self.model)

    def sqnr_db(self, quantized: Path) -> float:
        """The worst output's plain SQNR on the test samples. A Circle file needs the judge."""
        if quantized.suffix == ".circle":
            figures = _module("judge").judge(self.model, quantized, self.test, None, xnnpack=True)
            return float(figures["worst_output_sqnr_db"])
        pairs = zip(self.exact, self.outputs(quantized), strict=True)
        return min(10 * np.log10(np.square(x).sum() / np.square(y - x).sum()) for x, y in pairs)

    def milliseconds(self, files: list[Path]) -> list[float]:
        """The time of each .tflite file on one thread of XNNPACK. The files take turns."""
        interpreters = list(map(self._loaded, files))
        for interpreter in interpreters:
            for entry, values in zip(interpreter.get_input_details(), self.test, strict=True):
                interpreter.set_tensor(entry["index"], _stored(entry, values[0]))
        return [1e3 * x for x in least_seconds([x.invoke for x in interpreters], 0.4)]

    @staticmethod
    def _loaded(path: Path) -> Interpreter:
        interpreter = Interpreter(str(path), num_threads=1)
        interpreter.allocate_tensors()
        return interpreter


def _stored(entry: dict[str, Any], values: Any) -> Any:
    scale, zero = entry["quantization"]
    if scale and values.dtype.kind == "f":
        limits = np.iinfo(entry["dtype"])
        steps = np.rint(values / scale) + zero
        return np.clip(steps, limits.min, limits.max).astype(entry["dtype"])
    return values


def _real(entry: dict[str, Any], interpreter: Interpreter) -> Any:
    (scale, zero), values = entry["quantization"], interpreter.get_tensor(entry["index"])
    return (values.astype(np.float32) - zero) * scale if scale else values


@cache
def baselines() -> dict[tuple[str, str], dict[str, Any]]:
    """By model and peer; only where the peer gave a model."""
    rows = map(json.loads, (SHARED / "baselines.jsonl").read_text().splitlines())
    return {(row["model"], row["peer"]): row for row in rows if "mae" in row}
