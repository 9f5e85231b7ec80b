"""The `quantize` group: CircleQuantizer's algorithms and their parameters."""

from dataclasses import dataclass, field
from enum import auto
from typing import Any

from pipeline.choice import Choice
from pipeline.config.base import StageConfig
from pipeline.graph import DType
from pipeline.targets import Granularity


class Algorithm(Choice):
    """CircleQuantizer's algorithms."""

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
    levels: list[Any] | None = "${solver.levels}"  # type: ignore[assignment]
    selected: dict[str, bool] = field(default_factory=dict)
    """Each option of the group adds its name, which shows when Hydra merged several."""
    solver: Any = None
    """The solver's keys, for the algorithms that refuse them."""
