"""Bounds on what a model may cost."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from pipeline.analysis.cost import cost_of
from pipeline.config import SolverConfig
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.writer import file_size
from pipeline.graph import Model
from pipeline.targets import Runtime, Target

# The budgets that only a runtime can measure, and the target whose runtime does.
_MEASURED = {"max_arena_bytes": "tflm", "max_cycles": "ethos_u", "max_sram_bytes": "ethos_u"}


@dataclass(frozen=True)
class Budget:
    """A budget holds the `solver.*` limits on a model's cost. None means no limit."""

    max_wide_share: float | None = None
    max_bytes: int | None = None
    max_activation_bytes: int | None = None
    min_speedup: float | None = None
    max_arena_bytes: int | None = None
    max_cycles: int | None = None
    max_sram_bytes: int | None = None

    @staticmethod
    def of(config: SolverConfig) -> "Budget":
        return Budget(**{field.name: getattr(config, field.name) for field in fields(Budget)})

    def check(self, target: Target) -> None:
        """Refuse a limit on something that the target's runtime does not measure."""
        for key, measuring in _MEASURED.items():
            if key in self.limits and key.removeprefix("max_") not in target.runtime.measures:
                raise UserError(
                    f"solver.{key} is a budget of target={measuring}, and the target is "
                    f"{target.name}. Choose that target, or drop the key."
                )

    @property
    def limits(self) -> dict[str, float]:
        """Upper bounds by key. That of `min_speedup` is on the share of the float model's time."""
        given = {key: limit for key, limit in vars(self).items() if limit is not None}
        return given | ({"min_speedup": 1 / self.min_speedup} if self.min_speedup else {})

    def __bool__(self) -> bool:
        return bool(self.limits)

    def spent(self, model: Model, runtime: Runtime, time_share: float = 0.0) -> dict[str, float]:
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
        if not _MEASURED.keys().isdisjoint(self.limits):
            amounts |= {f"max_{name}": x for name, x in runtime.footprint(model).items()}
        return {key: amounts[key] for key in self.limits}

    def broken(self, spent: Mapping[str, float]) -> list[str]:
        return [
            f"a speedup of {100 // spent[key] / 100:g} for solver.{key}={self.min_speedup}"
            if key == "min_speedup"
            else f"{spent[key]:.10g}{' bytes' * key.endswith('bytes')} for solver.{key}={limit}"
            for key, limit in self.limits.items()
            if spent[key] > limit
        ]
