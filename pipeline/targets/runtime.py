"""The runtime on which a target's results are judged."""

from pathlib import Path

from pipeline.engine.session import Session
from pipeline.formats.samples import Samples
from pipeline.graph import Model


class Runtime:
    """Loads and checks results. This base class simulates them in float, on any target."""

    name = "simulation"
    is_simulated = True

    def load(self, model: Model) -> Session:
        """Make a result ready to run."""
        return Session.simulating(model)

    def check(self, path: Path, result: Model, reference: Model, samples: Samples | None) -> None:
        """Raise a `UserError` if the written file would be rejected or miscomputed when deployed.

        `result` is the file's model, and `reference` is the float model.
        """
