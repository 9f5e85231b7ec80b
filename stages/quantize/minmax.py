"""QuantizeWithMinMax: integer weights and activations, from the calibrated ranges."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.config import QuantizeConfig
from pipeline.errors import UserError
from pipeline.graph import Model
from pipeline.plan.ranges import Ranges
from pipeline.plan.recipe import Recipe
from pipeline.plan.scheme import Scheme
from pipeline.run import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target


@dataclass
class QuantizeWithMinMax(QuantizeConfig, Stage):
    """`finish` runs the algorithms of `quantize.then` on the integer model."""

    checks = ("model", "target")
    needs = ("model", "target", "ranges")
    makes = ("recipe", "finish")
    unkeyed = ("quant_config",)

    def check(self, model: Model, target: Target) -> None:
        if found := next((t for t in model.activations if t.is_quantized), None):
            raise UserError(
                f"The model is already quantized: {found.name!r} is {found.dtype}. Give its float "
                "original. job=evaluate scores it; quantize=Requantize turns int8 into uint8."
            )
        Scheme.of(self, model, target)

    def run(self, run: Run, model: Model, target: Target, ranges: Ranges) -> Artifacts:
        if self.quant_config:
            run.reads("quantize.quant_config", Path(self.quant_config).expanduser())
        recipe = Recipe(model, Scheme.of(self, model, target), ranges)
        return {"recipe": recipe, "finish": lambda quantized: quantized}
