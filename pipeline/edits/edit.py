"""The base class of the edits."""

from collections.abc import Callable
from dataclasses import dataclass

from pipeline.graph import Model
from pipeline.targets import Target


@dataclass(frozen=True)
class Edit:
    """An edit changes a quantized model. Its fields are the `quantize.*` keys that it reads."""

    def check(self, model: Model, *, first: bool) -> None:
        """Refuse bad settings before any work. `model` is what the run's first algorithm gets."""

    def apply(self, model: Model, target: Target, note: Callable[[str], None]) -> Model:
        """Return the changed model. `note` takes a line for the summary."""
        raise NotImplementedError
