"""Bounds on what a model may cost."""

from dataclasses import dataclass

from pipeline.formats.writer import file_size
from pipeline.graph import Model
from pipeline.graph.cost import cost_of


@dataclass(frozen=True)
class Budget:
    max_wide_share: float | None = None
    max_bytes: int | None = None
    max_activation_bytes: int | None = None

    def __bool__(self) -> bool:
        return any(limit is not None for limit in vars(self).values())

    def spent(self, model: Model) -> dict[str, float]:
        """What the model takes of each budget that is set."""
        if not self:
            return {}
        cost = cost_of(model)
        found = {
            "max_wide_share": cost.wide_mac_share,
            "max_bytes": 0 if self.max_bytes is None else file_size(model),
            "max_activation_bytes": cost.activation_bytes,
        }
        return {key: spent for key, spent in found.items() if getattr(self, key) is not None}

    def broken(self, model: Model) -> list[str]:
        return [
            f"{spent:.10g} for solver.{key}={getattr(self, key)}"
            for key, spent in self.spent(model).items()
            if spent > getattr(self, key)
        ]
