"""Data sets. Each format's reader gives a `Source`; one pass checks it and makes `Samples`."""

from typing import Any

from pipeline.formats.datasets.inputs import Inputs
from pipeline.formats.datasets.memory import offering, open_memory
from pipeline.formats.datasets.source import samples_of
from pipeline.formats.samples import Samples
from pipeline.graph import Model

__all__ = ["from_arrays", "offering"]


def from_arrays(arrays: Any, model: Model, labels: Any = None) -> Samples:
    """Checked samples with a `digest` of their content.

    `arrays` is an array with the sample axis first, a list with one such for each input, a mapping
    of them by name, or an iterable of samples. `offering` hands the same to a run.
    """
    inputs = Inputs(model)
    return samples_of(open_memory(arrays, labels, inputs, "The data"), inputs)
