"""Opens a data set and binds its arrays to a model's inputs."""

from pathlib import Path

import numpy as np

from pipeline.errors import UserError
from pipeline.formats.samples import Sample, Samples
from pipeline.graph import Model


def open_samples(path: Path, model: Model) -> Samples:
    inputs = model.main.inputs
    if path.suffix == ".npz":
        with np.load(path) as file:
            arrays = [
                file[t.name if t.name in file else f"input_{i}"] for i, t in enumerate(inputs)
            ]
            labels = file.get("labels")
        count = len(arrays[0])
    else:
        import h5py

        group = h5py.File(path)["value"]
        count, labels = len(group), None
        arrays = [
            np.stack([group[f"{k}/{i}"][()] for k in range(count)]) for i in range(len(inputs))
        ]

    def read(index: int) -> Sample:
        sample = [np.asarray(x[index], t.dtype.numpy) for x, t in zip(arrays, inputs, strict=True)]
        for values, tensor in zip(sample, inputs, strict=True):
            if not np.isfinite(values).all():
                raise UserError(f"{path}: sample {index} has NaN or infinity in {tensor.name!r}.")
        return sample

    return Samples(read, range(count), labels)
