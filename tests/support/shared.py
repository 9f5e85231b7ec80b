"""The corpus, goldens and judges beside the checkout. Tests that need them skip without."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is missing")


def tool(name):
    """A module of ../shared/tools, or the corpus's `load`."""
    sys.path += [p for p in (str(SHARED / "tools"), str(SHARED / "corpus")) if p not in sys.path]
    return importlib.import_module(name)


def folders(kind):
    return sorted(path.name for path in SHARED.glob(f"{kind}/*") if path.is_dir())


def corpus(name, folder, limit=None):
    """Overrides for a corpus model and its calibration samples."""
    inputs, _ = tool("load").load(name, "calibration")
    path = folder / f"{name}.npz"
    np.savez(path, **{f"input_{i}": values[:limit] for i, values in enumerate(inputs)})
    return f"model.path={SHARED / 'corpus' / name / 'model.tflite'}", f"data.path={path}"


def judged(name, path, split="test", limit=None):
    inputs, labels = tool("load").load(name, split)
    original = SHARED / "corpus" / name / "model.tflite"
    labels = None if labels is None or name in tool("judge").NOT_CLASSIFIERS else labels[:limit]
    inputs = [values[:limit] for values in inputs]
    return tool("judge").judge(original, path, inputs, labels, xnnpack=True)
