"""One algorithm of a chain."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from pipeline.config import QuantizeConfig
from pipeline.errors import UserError
from pipeline.graph import DType, Model
from pipeline.targets import Target


@dataclass
class Step:
    config: QuantizeConfig
    target: Target
    note: Callable[[str], None] = lambda text: None

    keys: ClassVar[tuple[str, ...]] = ()
    """The `quantize.*` keys that it reads."""
    takes_float: ClassVar[bool] = False
    """It starts from a float model, so it can only come first."""

    def check(self, model: Model, *, first: bool) -> None:
        """Refuse bad settings. `model` is what the chain's first algorithm gets."""

    def __call__(self, model: Model) -> Model:
        raise NotImplementedError

    def require_float(self, model: Model) -> None:
        if found := next((t for t in model.activations if t.is_quantized), None):
            raise UserError(
                f"The model is already quantized: {found.name!r} is {found.dtype}. Give its float "
                "original. job=evaluate scores it; quantize=Requantize turns int8 into uint8."
            )

    def conversion(self, source: DType, *results: DType) -> DType:
        """The output type, once both types are found valid. The first result is the default."""
        given = self.config.input_model_dtype, self.config.output_model_dtype or results[0]
        if given[0] is not source or given[1] not in results:
            raise UserError(
                f"quantize={type(self).__name__} cannot go from {given[0]} to {given[1]} on "
                f"target={self.target.name}. It goes from {source} (quantize.input_model_dtype) "
                f"to {' or '.join(map(str, results))} (quantize.output_model_dtype)."
            )
        return given[1]
