"""The `quantize.*` keys, checked against a model and a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pipeline.config import QuantizeConfig
from pipeline.errors import UserError
from pipeline.graph import DType, Model, Operator, Tensor
from pipeline.plan.layers import LayerFile, resolve_layers
from pipeline.plan.levels import allowed_levels
from pipeline.targets import Precision, Rule, Target, Tie, circle


@dataclass(frozen=True)
class Scheme:
    target: Target
    default: Precision
    pins: Mapping[str, Precision]
    """The layers that the user set."""
    input_types: tuple[DType, ...]
    output_types: tuple[DType, ...]
    guarded: bool = True
    allow_float: bool = True
    save_min_max: bool = False
    levels: tuple[int, ...] = (8, 16)
    """What the run may choose without being told to."""
    float_as_last_resort: bool = True
    """Whether an operator may be float where 16 bits fail, on a target without that level too."""

    def precision(self, op: Operator) -> Precision:
        """What an operator runs in, unless a solver chooses otherwise."""
        return self.target.nearest(op, self.pins.get(op.layer, self.default))

    @staticmethod
    def of(config: QuantizeConfig, model: Model, target: Target) -> "Scheme":
        file = (
            LayerFile.read(Path(config.quant_config).expanduser())
            if config.quant_config
            else LayerFile()
        )
        dtype = config.output_model_dtype or file.dtype or target.narrow
        if config.input_model_dtype is not DType.float32 or dtype is DType.float32:
            raise UserError(
                f"quantize={config.algorithm} cannot go from {config.input_model_dtype} "
                f"to {dtype}. It goes from float32 to {' or '.join(map(str, target.weights))}."
            )
        default = target.precision(
            dtype, config.granularity or file.granularity, config.weight_bits
        )
        if not config.guards and target is circle.TARGET:
            target = replace(target, rules=circle.ONE_RULES)
        if config.TF_style_maxpool and not target.rules["MAX_POOL_2D"].tie:
            target = replace(target, rules={**target.rules, "MAX_POOL_2D": Rule(Tie.FORWARD)})
        border = DType.float32 if config.guards else dtype
        levels = allowed_levels(config.levels, target)
        return Scheme(
            target,
            default,
            resolve_layers([*file.layers, *config.layer_params], model, target, default),
            _borders("input_type", config.input_type or border, model.main.inputs, target),
            _borders("output_type", config.output_type or border, model.main.outputs, target),
            config.guards,
            config.allow_float,
            config.save_min_max,
            tuple(levels),
            config.allow_float and (config.levels is None or 32 in levels),
        )


def _borders(key: str, given: Any, tensors: Sequence[Tensor], target: Target) -> tuple[DType, ...]:
    """One type for each tensor, from one type for the float ones or from a list for all."""
    key = f"quantize.{key}"
    texts = given if isinstance(given, list) else str(given).split(",")
    types = [DType.parse(text, key) for text in texts]
    if len(types) == 1:
        types = [types[0] if tensor.is_float else tensor.dtype for tensor in tensors]
    if len(types) != len(tensors):
        raise UserError(
            f"{key} has {len(types)} types for {len(tensors)} tensors. Give one or all."
        )
    for tensor, dtype in zip(tensors, types, strict=True):
        allowed = target.borders if tensor.is_float else (tensor.dtype,)
        if dtype not in allowed:
            raise UserError(
                f"{key}: {tensor.name!r} is {tensor.dtype} and cannot become {dtype} on "
                f"target={target.name}. Use {' or '.join(map(str, allowed))}."
            )
    return tuple(types)
