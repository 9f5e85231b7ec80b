"""The runtime on which a target's results are judged."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.engine.session import Session
from pipeline.formats.samples import Sample, Samples
from pipeline.graph import Model


@dataclass(frozen=True)
class Latency:
    """The measured time of one run on one thread, in milliseconds, beside the source's."""

    ms: float
    float_ms: float
    speedup: float
    undelegated: list[str]
    """The operators that the runtime's delegate leaves to slower kernels."""


class Runtime:
    """Loads and checks results. This base class simulates them in float, on any target."""

    name = "simulation"
    is_simulated = True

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
