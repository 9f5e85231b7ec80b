"""The algorithm of a run and those of `quantize.then`, checked as a whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from pathlib import Path

from pipeline.config import Algorithm, QuantizeConfig
from pipeline.errors import UserError
from pipeline.graph import Model
from pipeline.run import Run
from pipeline.stage import Stage
from pipeline.targets import Target, onert
from stages.quantize.fake import ConvertToFakeQuantizedModel
from stages.quantize.force import CopyQuantParam, ForceQuantParam
from stages.quantize.onert import for_onert
from stages.quantize.requantize import Requantize
from stages.quantize.scheme import QuantizeDequantizeWeights, QuantizeWithMinMax
from stages.quantize.step import Step
from stages.quantize.weights import QuantizeWeights

STEPS: dict[Algorithm, type[Step]] = {
    Algorithm[step.__name__]: step
    for step in (
        QuantizeDequantizeWeights,
        QuantizeWithMinMax,
        QuantizeWeights,
        Requantize,
        ForceQuantParam,
        CopyQuantParam,
        ConvertToFakeQuantizedModel,
    )
}


@dataclass
class Chain(QuantizeConfig, Stage):
    unkeyed = ("quant_config", "solver")

    def __post_init__(self) -> None:
        # Merged options switch off each other's stages, so this cannot wait for `check`.
        if len(self.selected) > 1:
            first, *rest = self.selected
            raise UserError(
                f"quantize takes one algorithm. Chain them as quantize={first} "
                f"quantize.then=[{','.join(rest)}]."
            )
        self.check_order()
        self.check_keys()

    @property
    def algorithms(self) -> list[Algorithm]:
        return [self.algorithm, *self.then]

    def check_order(self) -> None:
        followers = [algorithm for algorithm, step in STEPS.items() if not step.takes_float]
        for before, algorithm in pairwise(self.algorithms):
            if before is Algorithm.QuantizeDequantizeWeights:
                raise UserError(
                    f"quantize.then: {before} leaves a float model, so nothing can follow it. "
                    "For one-quantize's chain use quantize=QuantizeWithMinMax "
                    "calibrate.rounded_weights=true."
                )
            if algorithm not in followers:
                raise UserError(
                    f"quantize.then: {algorithm} needs a float model, so it can only come first. "
                    f"{_listed(followers)} can follow."
                )

    def check_keys(self) -> None:
        used = dict.fromkeys(key for algorithm in self.algorithms for key in STEPS[algorithm].keys)
        unset = QuantizeConfig()
        for key in dict.fromkeys(key for step in STEPS.values() for key in step.keys):
            if key not in used and getattr(self, key) != getattr(unset, key):
                readers = [algorithm for algorithm, step in STEPS.items() if key in step.keys]
                raise UserError(
                    f"quantize.{key} has no effect on {_listed(self.algorithms)}, whose keys are: "
                    f"{_listed(list(used)) or 'none'}. It is for {_listed(readers)}; choose that "
                    "with quantize=NAME or quantize.then=[NAME]."
                )

    def check_steps(self, model: Model, target: Target) -> None:
        if target is onert.TARGET:
            onert.require_kernels(model)
        for index, algorithm in enumerate(self.algorithms):
            STEPS[algorithm](self, target).check(model, first=index == 0)

    def finish(self, run: Run, target: Target) -> Callable[[Model], Model]:
        if self.quant_config:
            run.reads("quantize.quant_config", Path(self.quant_config).expanduser())
        run.record["algorithms"] = list(map(str, self.algorithms))
        steps: list[Callable[[Model], Model]] = [
            STEPS[algorithm](self, target, run.note) for algorithm in self.algorithms
        ]
        steps += [for_onert] if target is onert.TARGET else []
        return lambda model: reduce(lambda made, step: step(made), steps, model)


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
