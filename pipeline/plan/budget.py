"""Bounds on what a model may cost."""

from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.analysis.cost import cost_of
from pipeline.formats.flatbuffer.writer import file_size
from pipeline.graph import Model


@dataclass(frozen=True)
class Budget:
    """A budget holds the `solver.max_*` limits on a model's cost. None means no limit."""

    max_wide_share: float | None = None
    max_bytes: int | None = None
    max_activation_bytes: int | None = None

    @property
    def limits(self) -> dict[str, float]:
        return {key: limit for key, limit in vars(self).items() if limit is not None}

    def __bool__(self) -> bool:
        return bool(self.limits)

    def spent(self, model: Model) -> dict[str, float]:
        """What the model takes of each budget that is set."""
        if not self:
            return {}
        cost = cost_of(model)
        amounts = {
            "max_wide_share": cost.wide_mac_share,
            "max_bytes": 0 if self.max_bytes is None else file_size(model),
            "max_activation_bytes": cost.activation_bytes,
        }
        return {key: amounts[key] for key in self.limits}

    def broken(self, spent: Mapping[str, float]) -> list[str]:
        return [
            f"{spent[key]:.10g}{' bytes' * key.endswith('bytes')} for solver.{key}={limit}"
            for key, limit in self.limits.items()
            if spent[key] > limit
        ]
