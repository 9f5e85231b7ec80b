"""The `quantize.*` keys, checked against a model and a target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config import Algorithm, QuantizeConfig
from pipeline.errors import UserError
from pipeline.formats.one.layer_config import LayerFile, layer_config
from pipeline.graph import FLOAT, DType, Granularity, Mode, Model, Operator, Tensor
from pipeline.graph.mode import Compute, Level, in_blocks, level_named, weights_only
from pipeline.plan.layer_settings import resolve_layers
from pipeline.targets import Target


@dataclass(frozen=True)
class Scheme:
    """A scheme holds the user's `quantize.*` settings, resolved for one model and one target."""

    target: Target
    default: Mode
    pins: Mapping[str, Mode]
    """The modes that the user set for single layers."""
    input_types: tuple[DType, ...]
    output_types: tuple[DType, ...]
    levels: Mapping[Level, Mode]
    """The modes that the run may choose without being told to."""
    one_compatible: bool = False
    """Whether ranges and ties are exactly ONE's, without the guards."""
    allow_float: bool = True
    save_min_max: bool = False
    float_as_last_resort: bool = True
    """Whether an operator may be float where 16 bits fail, on a target without that level too."""
    weights_stay_float: bool = False
    """Whether the result is float, with only its weights moved onto their grids."""
    gates: bool = True
    """Whether refinement adds gates where `refine.gates` is unset."""
    edited: bool = False
    """Whether an algorithm goes on to change the integers, which must then all be there."""

    @property
    def wide(self) -> Mode | None:
        """The mode for a few small operators that 8 bits would spoil, if the run allows any."""
        return FLOAT if self.target.for_speed else self.levels.get(16)

    def mode(self, op: Operator) -> Mode:
        """The mode in which an operator runs, unless a solver chooses another."""
        return self.target.resolve(op, self.pins.get(op.layer, self.default))

    def layer_config(self, layers: Mapping[str, Mode], model_path: str) -> str:
        """The text of a file for `quantize.quant_config` that gives the layers these modes."""
        return layer_config(self.default, layers, model_path, gates=self.gates)

    @staticmethod
    def of(
        config: QuantizeConfig, model: Model, target: Target, levels: Sequence[Any] | None = None
    ) -> "Scheme":
        """Resolve the keys, or raise a `UserError`. `levels` is the value of `solver.levels`."""
        path, one = config.quant_config, not config.guards
        file = LayerFile.read(Path(path).expanduser()) if path else LayerFile()
        if config.algorithm is Algorithm.QuantizeWeights:
            default = _weights_mode(config, target)
        else:
            dtype = config.result_type(
                DType.float32, [*target.integer_modes], target.name, file.dtype
            )
            default = target.mode(dtype, config.granularity or file.granularity, config.weight_bits)
        target = target.configured(one_compatible=one, tied_max_pool=config.TF_style_maxpool)
        on_grid = config.algorithm is Algorithm.QuantizeDequantizeWeights
        listed = allowed_levels(levels, target)
        floats = [target.levels[level] for level in listed if not target.levels[level].is_integer]
        _check_listed(config, default, listed, integers=len(floats) < len(listed))
        if floats and len(floats) == len(listed) and not file.dtype:
            default = floats[0]
        allow_float = config.allow_float and target.runs_float
        mixed = allow_float and bool(floats or not listed)
        # Slow integer kernels are for those who ask for integers or 16 bits, or go on to edit them.
        wide = default.activations.bits == 16 or (16 in listed and set(floats) <= {FLOAT})
        edited = on_grid or set(config.then) - {Algorithm.ConvertToFakeQuantizedModel}
        for_speed = mixed and not (edited or wide)
        target = target.without_slow_kernels(integer=for_speed)
        io_type = default.activations if one and not on_grid else target.io_type
        allowed, modes = listed or target.default_levels, target.levels_like(default)
        return Scheme(
            target,
            default,
            resolve_layers([*file.layers, *config.layer_params], model, target, default),
            _io_types("input_type", config.input_type or io_type, model.main.inputs, target),
            _io_types("output_type", config.output_type or io_type, model.main.outputs, target),
            {level: modes[level] for level in allowed},
            one,
            allow_float,
            config.save_min_max,
            mixed,
            on_grid,
            file.gates,
            bool(edited),
        )


def allowed_levels(given: Sequence[Any] | None, target: Target) -> list[Level]:
    """The target's levels that `solver.levels` lists, in the target's order."""
    if not isinstance(given, list | None):
        raise UserError(f"solver.levels is {given!r}. Give a list, such as [8] or [8, 16].")
    wanted = set(map(level_named, given or ()))
    if given == [] or not wanted <= target.levels.keys():
        raise UserError(f"solver.levels is {given}. target={target.name} runs {[*target.levels]}.")
    return [level for level in target.levels if level in wanted]


def _check_listed(
    config: QuantizeConfig, mode: Mode, listed: list[Level], *, integers: bool
) -> None:
    """Refuse a key that asks for a mode which `solver.levels` leaves out."""
    if not listed or mode.level in listed:
        return
    asked = {
        "weight_bits": config.weight_bits != 8,
        "output_model_dtype": config.output_model_dtype,
        "granularity": config.granularity is Granularity.layer and not integers,
    }
    if key := next((key for key, given in asked.items() if given), None):
        raise UserError(
            f"quantize.{key}={getattr(config, key)} asks for level {mode.level}, but solver.levels "
            f"is [{', '.join(map(str, listed))}]. Set solver.levels=[{mode.level}], or unset it."
        )


def _weights_mode(config: QuantizeConfig, target: Target) -> Mode:
    """The mode of QuantizeWeights: symmetric per-channel weights under float activations."""
    if config.granularity and config.granularity.block:
        types = [DType.int4] if config.weight_bits == 4 else [DType.int8, DType.int4]
        types = [t for t in types if in_blocks(t, config.granularity.block) in target.modes]
        dtype = config.result_type(DType.float32, types or [DType.int4], target.name)
        return target.blockwise(dtype, config.granularity)
    if weights_only(DType.int8) not in target.modes:
        raise UserError(
            f"target={target.name} cannot run per-channel weights under float activations. "
            "Use quantize=QuantizeWithMinMax or target=litert."
        )
    if config.weight_bits not in (4, 8):
        raise UserError(f"quantize.weight_bits is {config.weight_bits}. Use 8 or 4.")
    types = [DType.int8, DType.int4, DType.int16] if config.weight_bits == 8 else [DType.int4]
    types = [dtype for dtype in types if weights_only(dtype) in target.modes]
    dtype = config.result_type(DType.float32, types, target.name)
    if config.granularity is Granularity.layer:
        raise UserError(
            f"quantize=QuantizeWeights has no {dtype} with granularity layer. Use channel."
        )
    mode = weights_only(dtype, Compute.dynamic if config.hybrid else Compute.float)
    if mode not in target.modes:
        raise UserError("quantize.hybrid chooses LiteRT's kernels. Use it with target=litert.")
    return mode


def _io_types(key: str, given: Any, tensors: Sequence[Tensor], target: Target) -> tuple[DType, ...]:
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
        allowed = target.io_types if tensor.is_float else (tensor.dtype,)
        if dtype not in allowed:
            raise UserError(
                f"{key}: {tensor.name!r} is {tensor.dtype} and cannot become {dtype} on "
                f"target={target.name}. Use {' or '.join(map(str, allowed))}."
            )
    return tuple(types)
