"""What the targets share whose .tflite files go into firmware."""

from collections.abc import Iterator

from pipeline.errors import UserError
from pipeline.graph import DType, Format, Granularity, Model, Operator
from pipeline.rewrite.base import Rewrite
from pipeline.targets.litert import LiteRT
from pipeline.targets.target import Target
from pipeline.targets.tflm.rewrites import (
    arithmetic_to_products,
    fix_sizes,
    ordered_gathers_to_reshapes,
    selects_to_v2,
)


class Embedded(Target):
    """Their files are LiteRT's too, and their kernels follow its reference kernels."""

    format = Format.tflite
    granularities = dict.fromkeys(
        (DType.int8, DType.int16), (Granularity.channel, Granularity.layer)
    )
    io_types = LiteRT.io_types
    rewrites: tuple[Rewrite, ...] = (
        fix_sizes,
        arithmetic_to_products,
        selects_to_v2,
        ordered_gathers_to_reshapes,
    )
    accumulator_bits = LiteRT.accumulator_bits
    most_quantize_steps = LiteRT.most_quantize_steps
    keeps_output_names = True

    def check_model(self, model: Model) -> None:
        if len(model.entries) > 1:
            raise UserError(
                f"The model has {len(model.entries)} entry points, and target={self.name} runs "
                "only the first. Export each signature as a model of its own."
            )
        for tensor in model.main.inputs:
            if -1 in (sizes := tensor.shape_signature or ())[1:]:
                raise UserError(
                    f"The input {tensor.name!r} has the dynamic shape {list(sizes)}, and "
                    f"target={self.name} needs a static one. Give it in model.input_shapes."
                )

    def check_requantized(self, model: Model) -> None:
        raise UserError(f"target={self.name} has no uint8 kernels. Use target=litert.")

    def faults(self, op: Operator) -> Iterator[str]:
        return LiteRT().faults(op)

    def export(self, model: Model) -> Model:
        return LiteRT().with_kernels(self.kernels).export(super().export(model))
