"""The runtime on which a target's results are judged."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.engine.session import Session
from pipeline.formats.samples import Sample, Samples
from pipeline.graph import Graph, Model, Operator


@dataclass(frozen=True)
class Latency:
    """The measured time of one run on one thread, in milliseconds, beside the source's."""

    ms: float
    float_ms: float
    speedup: float
    undelegated: list[str]
    """The operators that the runtime's delegate leaves to slower kernels."""


@dataclass(frozen=True)
class Firmware:
    """A result as a microcontroller holds it, and what its interpreter must be given."""

    file: str
    content: bytes
    kernels: list[str]
    """The methods of `tflite::MicroMutableOpResolver` that add its operators."""
    arena_bytes: int
    arena_is_estimate: bool


def zeros_for(graph: Graph) -> Sample:
    """A sample for a run that has none."""
    return [np.zeros(t.shape, "f4" if t.is_quantized else t.dtype.numpy) for t in graph.inputs]


class Runtime:
    """Loads and checks results. This base class simulates them in float, on any target."""

    name = "simulation"
    is_simulated = True
    weight_headroom = 1.0
    """Calibrated rounding widens the weights' ranges by this. Smaller integers compress better."""
    measures: tuple[str, ...] = ()
    """The figures that `footprint` gives, such as "cycles". Each has a budget, `solver.max_*`."""

    def load(self, model: Model) -> Session:
        """Make a result ready to run."""
        return Session.simulating(model)

    def check(
        self, path: Path, result: Model, reference: Model, samples: Samples | None
    ) -> str | None:
        """Raise a `UserError` if the written file would be rejected or miscomputed when deployed.

        `result` is the file's model, and `reference` is the float model. Any text that is
        returned becomes a note.
        """
        return None

    def latency(self, result: Model, source: Model, sample: Sample) -> Latency | None:
        """Time a result beside its source on one sample. A simulation has no time to give."""
        return None

    def footprint(self, result: Model) -> dict[str, int]:
        """What a result takes of the device, by the names in `measures`."""
        return {}

    def cycles(self, result: Model) -> Mapping[Operator, float]:
        """What each operator of a result costs, on a runtime that measures "cycles"."""
        raise NotImplementedError

    def firmware(self, result: Model) -> Firmware | None:
        """The form in which a result is deployed, if that is not its own file."""
        return None
