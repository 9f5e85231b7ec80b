"""Types the `quantize` group: CircleQuantizer's algorithms and their parameters."""

from dataclasses import dataclass, field
from enum import auto
from typing import Any

from pipeline.config.base import StageConfig
from pipeline.errors import UserError
from pipeline.graph import DType, Granularity
from pipeline.util.choice import Choice


class Algorithm(Choice):
    """These are circleQuantizer's algorithms."""

    QuantizeDequantizeWeights = auto()
    QuantizeWithMinMax = auto()
    Requantize = auto()
    CopyQuantParam = auto()
    ForceQuantParam = auto()
    ConvertToFakeQuantizedModel = auto()
    QuantizeWeights = auto()


@dataclass
class QuantizeConfig(StageConfig):
    algorithm: Algorithm = Algorithm.QuantizeWithMinMax
    then: list[Algorithm] = field(default_factory=list)
    input_model_dtype: DType = DType.float32
    output_model_dtype: DType | None = None
    granularity: Granularity | None = None
    tensor_names: list[str] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)
    zero_points: list[int] = field(default_factory=list)
    layer_params: list[Any] = field(default_factory=list)
    src_tensor_names: list[str] = field(default_factory=list)
    dst_tensor_names: list[str] = field(default_factory=list)
    input_type: Any = None
    output_type: Any = None
    TF_style_maxpool: bool = False
    save_min_max: bool = False
    quant_config: str | None = None
    weight_bits: int = 8
    hybrid: bool = False
    allow_float: bool = True
    guards: bool = True
    portable: bool = True
    follow_metadata: bool = True

    def result_type(
        self, given: DType, allowed: list[DType], target: str, default: DType | None = None
    ) -> DType:
        """Return the type to convert to, by default the first allowed, or raise a `UserError`."""
        wanted = self.output_model_dtype or default or allowed[0]
        if self.input_model_dtype is not given or wanted not in allowed:
            raise UserError(
                f"quantize={self.algorithm} cannot go from {self.input_model_dtype} to {wanted} on "
                f"target={target}. It goes from {given} (quantize.input_model_dtype) "
                f"to {' or '.join(map(str, allowed))} (quantize.output_model_dtype)."
            )
        return wanted
