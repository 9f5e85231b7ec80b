"""The quantize stage of experiment=llm: weights under float activations, so without ranges."""

from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.config import (
    CalibrateConfig,
    PropagateConfig,
    QuantizeConfig,
    RefineConfig,
    SolverConfig,
)
from pipeline.config.unread import refuse_unread
from pipeline.errors import UserError, some
from pipeline.graph import FLOAT, Model
from pipeline.graph.mode import Compute
from pipeline.plan.ranges import Ranges
from pipeline.plan.recipe import Recipe
from pipeline.plan.scheme import Scheme, allowed_levels
from pipeline.run.context import Run
from pipeline.stage import Artifacts, Stage
from pipeline.targets import Target

# The keys of each group that experiment=llm reads.
_READ = {
    "calibrate": (CalibrateConfig, ()),
    "propagate": (PropagateConfig, ()),
    "refine": (RefineConfig, ("equalize", "rounding")),
    "solver": (SolverConfig, ("max_bytes", "max_kl", "levels")),
}
_OWN_STAGES = "data", "refine", "solver", "dump"


@dataclass
class LanguageQuantize(QuantizeConfig, Stage):
    """This stage makes the recipe, and refuses the settings that a language model cannot take."""

    borrows = (*_READ, "solver.levels", "data", "dump")
    unkeyed = ("quant_config", *_READ, "data", "dump")
    needs = ("model", "target")
    makes = ("recipe", "edits")

    def check(self) -> None:
        for group in _OWN_STAGES:
            keys = self.borrowed[group]
            ordinary = keys["_target_"].startswith("stages.") and "Language" not in keys["_target_"]
            if ordinary and keys.get("enabled", True):
                raise UserError(
                    f"experiment=llm has a {group} stage of its own. Leave {group}=NAME out. "
                    "For one mode throughout, name it alone in solver.levels."
                )
        refuse_unread("quantize", vars(self), QuantizeConfig, ("layer_params", "quant_config"))
        for group, (kind, read) in _READ.items():
            refuse_unread(group, self.borrowed[group], kind, read)

    def scheme(self, model: Model, target: Target) -> Scheme:
        usual = [name for name, mode in target.levels.items() if mode.compute is Compute.dynamic]
        levels = allowed_levels(self.borrowed["solver.levels"], target) or usual
        if not any(mode.block for mode in target.levels.values()):
            raise UserError(f"target={target.name} runs no language models. Use target=litert.")
        scheme = Scheme.of(self, model, target, levels)
        asked = (*scheme.levels.values(), *scheme.pins.values())
        if integer := next((mode for mode in asked if mode.is_integer), None):
            floats = (name for name, mode in target.levels.items() if not mode.is_integer)
            raise UserError(
                f"experiment=llm keeps the activations float, so no layer can be {integer}. "
                f"In solver.levels and quantize.layer_params, use {some(floats, 12)}."
            )
        return replace(scheme, target=target, default=FLOAT)

    def run(self, run: Run, model: Model, target: Target) -> Artifacts:
        target.check_model(model)
        if quantized := next((t for t in model.activations if t.is_quantized), None):
            raise UserError(
                f"The model is already quantized: {quantized.name!r} is {quantized.dtype}. "
                "Give its float original."
            )
        if self.quant_config:
            run.reads("quantize.quant_config", Path(self.quant_config).expanduser())
        return {"recipe": Recipe(model, self.scheme(model, target), Ranges({})), "edits": ()}
