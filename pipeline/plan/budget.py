"""Bounds on what a model may cost."""

from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.analysis.cost import cost_of
from pipeline.formats.flatbuffer.writer import file_size
from pipeline.graph import Model


@dataclass(frozen=True)
class Budget:
    """A budget holds the `solver.*` limits on a model's cost. None means no limit."""

    max_wide_share: float | None = None
    max_bytes: int | None = None
    max_activation_bytes: int | None = None
    min_speedup: float | None = None

    @property
    def limits(self) -> dict[str, float]:
        """Upper bounds by key. That of `min_speedup` is on the share of the float model's time."""
        given = {key: limit for key, limit in vars(self).items() if limit is not None}
        return given | ({"min_speedup": 1 / self.min_speedup} if self.min_speedup else {})

    def __bool__(self) -> bool:
        return bool(self.limits)

    def spent(self, model: Model, time_share: float = 0.0) -> dict[str, float]:
        """What the model takes of each budget that is set. Only a solver predicts `time_share`."""
        if not self:
            return {}
        cost = cost_of(model)
        amounts = {
            "max_wide_share": cost.wide_mac_share,
            "max_bytes": 0 if self.max_bytes is None else file_size(model),
            "max_activation_bytes": cost.activation_bytes,
            "min_speedup": time_share,
        }
        return {key: amounts[key] for key in self.limits}

    def broken(self, spent: Mapping[str, float]) -> list[str]:
        return [
            f"a speedup of {100 // spent[key] / 100:g} for solver.{key}={self.min_speedup}"
            if key == "min_speedup"
            else f"{spent[key]:.10g}{' bytes' * key.endswith('bytes')} for solver.{key}={limit}"
            for key, limit in self.limits.items()
            if spent[key] > limit
        ]
