"""The algorithm of a run and those of `quantize.then`, checked as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

from pipeline.config import Algorithm, QuantizeConfig
from pipeline.edits.edit import Edit
from pipeline.edits.fake import ConvertToFakeQuantizedModel
from pipeline.edits.force import CopyQuantParam, ForceQuantParam
from pipeline.edits.requantize import Requantize
from pipeline.errors import UserError
from pipeline.graph import DType, Model
from pipeline.plan.scheme import Scheme
from pipeline.run.context import Run
from pipeline.stage import Stage
from pipeline.targets import Target

_TYPE_KEYS = "input_model_dtype", "output_model_dtype"
_MODE_KEYS = *_TYPE_KEYS, "granularity", "weight_bits"
_LAYER_KEYS = *_MODE_KEYS, "layer_params", "quant_config"
EDITS: dict[Algorithm, type[Edit]] = {
    Algorithm[kind.__name__]: kind
    for kind in (Requantize, ForceQuantParam, CopyQuantParam, ConvertToFakeQuantizedModel)
}
"""The algorithms that change a quantized model. The others make a plan for a float one."""
KEYS: dict[Algorithm, tuple[str, ...]] = {
    **{algorithm: tuple(f.name for f in fields(kind)) for algorithm, kind in EDITS.items()},
    Algorithm.Requantize: _TYPE_KEYS,
    Algorithm.QuantizeDequantizeWeights: _LAYER_KEYS,
    Algorithm.QuantizeWeights: (*_MODE_KEYS, "hybrid"),
    Algorithm.QuantizeWithMinMax: (
        *_LAYER_KEYS,
        *("input_type", "output_type", "TF_style_maxpool", "save_min_max", "allow_float"),
        "follow_metadata",
    ),
}
"""The `quantize.*` keys that each algorithm reads."""


@dataclass
class Chain(QuantizeConfig, Stage):
    """This base of the quantize stages checks the algorithms, and gives `dump` their edits."""

    unkeyed: ClassVar[tuple[str, ...]] = ("quant_config",)

    def __post_init__(self) -> None:
        self.check_order()
        self.check_keys()

    @property
    def algorithms(self) -> list[Algorithm]:
        return [self.algorithm, *self.then]

    def check_order(self) -> None:
        for before, algorithm in pairwise(self.algorithms):
            if before is Algorithm.QuantizeDequantizeWeights:
                raise UserError(
                    f"quantize.then: {before} leaves a float model, so nothing can follow it. "
                    "For one-quantize's chain use quantize=QuantizeWithMinMax "
                    "calibrate.rounded_weights=true."
                )
            if algorithm not in EDITS:
                raise UserError(
                    f"quantize.then: {algorithm} needs a float model, so it can only come first. "
                    f"{_listed([*EDITS])} can follow."
                )

    def check_keys(self) -> None:
        used = dict.fromkeys(key for algorithm in self.algorithms for key in KEYS[algorithm])
        unset = QuantizeConfig()
        for key in dict.fromkeys(key for keys in KEYS.values() for key in keys):
            if key not in used and getattr(self, key) != getattr(unset, key):
                readers = [algorithm for algorithm, keys in KEYS.items() if key in keys]
                raise UserError(
                    f"quantize.{key} has no effect on {_listed(self.algorithms)}, whose keys are: "
                    f"{_listed(list(used)) or 'none'}. It is for {_listed(readers)}; choose that "
                    "with quantize=NAME or quantize.then=[NAME]."
                )

    @property
    def edits(self) -> tuple[Edit, ...]:
        kinds = (EDITS[algorithm] for algorithm in self.algorithms if algorithm in EDITS)
        return tuple(kind(*(getattr(self, f.name) for f in fields(kind))) for kind in kinds)

    def check_algorithms(self, model: Model, target: Target) -> None:
        """Refuse settings that do not fit the target, or the first algorithm's model."""
        target.check_model(model)
        if self.algorithm is Algorithm.Requantize:
            self.result_type(DType.int8, [DType.uint8], target.name)
        elif self.algorithm not in EDITS:
            if quantized := next((t for t in model.activations if t.is_quantized), None):
                raise UserError(
                    f"The model is already quantized: {quantized.name!r} is {quantized.dtype}. "
                    "Give its float original. job=evaluate scores it; quantize=Requantize turns "
                    "int8 into uint8."
                )
            self.scheme(model, target)
        for index, edit in enumerate(self.edits):
            edit.check(model, first=index == 0 and self.algorithm in EDITS)

    def scheme(self, model: Model, target: Target) -> Scheme:
        return Scheme.of(self, model, target, self.borrowed.get("solver.levels"))

    def declare(self, run: Run) -> None:
        if self.quant_config:
            run.reads("quantize.quant_config", Path(self.quant_config).expanduser())
        run.record["algorithms"] = list(map(str, self.algorithms))


def _listed(items: Sequence[object]) -> str:
    return ", ".join(map(str, items))
