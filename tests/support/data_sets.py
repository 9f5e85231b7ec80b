"""Opens data sets as a run does, for models that only have inputs."""

import tempfile
from pathlib import Path

import numpy as np

from pipeline.config import CacheConfig
from pipeline.graph import DType, Model
from pipeline.run.cache import Cache
from pipeline.run.context import Run
from stages.load.data import LoadData
from tests.support.nets import Net


def taking(classes=3, **inputs):
    """A model with these inputs: each a shape with -1 where dynamic, or a shape and a type."""
    net = Net()
    for name, spec in inputs.items():
        shape, dtype = spec if spec and isinstance(spec[-1], DType) else (spec, DType.float32)
        signature = shape if -1 in shape else None
        net.input(*map(abs, shape), name=name, dtype=dtype, signature=signature)
    return Model((net.graph(net.add("ABS", net.inputs[:1], (1, classes))),))


def loading(model, path, **keys):
    """The samples, and the run that read them."""
    stage = LoadData(path=path and str(path), holdout=0, seed=0, **keys)
    run = Run(Path(tempfile.gettempdir(), "unwritten"), Cache(CacheConfig(enabled=False)))
    stage.borrowed = {"quantize.guards": False}  # The samples then come as they were read.
    stage.check()
    return stage.run(run, model)["data"].calibration, run


def load(model, path, **keys):
    return loading(model, path, **keys)[0]


def column(samples, position=0):
    return np.stack([sample[position] for sample in samples])


def labels(samples):
    return [np.asarray(samples.label(index)).tolist() for index in range(len(samples))]


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def npz(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"
