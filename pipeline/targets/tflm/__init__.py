"""LiteRT for Microcontrollers (TFLM)."""

from importlib import metadata
from importlib.util import find_spec
from typing import Any

from pipeline.graph import FLOAT, DType, Granularity, Mode, Model, Operator
from pipeline.stage import Artifacts
from pipeline.targets.kernel import Kernel
from pipeline.targets.litert.kernels import INT8, INT8_W4, INT16
from pipeline.targets.tflm.arena import with_plan
from pipeline.targets.tflm.embedded import Embedded
from pipeline.targets.tflm.expansions import expanding
from pipeline.targets.tflm.kernels import KERNELS
from pipeline.targets.tflm.operators import refuse_missing
from pipeline.targets.tflm.rewrites import (
    clamps_to_bounds,
    drop_flattening,
    fold_ranks,
    pad_before_batching,
    split_deep_transposes,
    split_long_joins,
    tiles_to_joins,
    unsigned_through_int8,
)
from pipeline.targets.tflm.runtime import Micro, ReferenceKernels


def _refuse_missing_operators(model: Model) -> Model:
    """It comes after the rewrites, and spares the run its calibration. GELU is expanded later."""
    refuse_missing([op for op in model.operators if op.code != "GELU"])
    return model


class Tflm(Embedded):
    """This target writes .tflite files with a memory plan, and judges them on TFLM."""

    name = "tflm"
    runtimes = "LiteRT for Microcontrollers (TFLM)"
    kernels = KERNELS
    levels = {mode.level: mode for mode in (INT8_W4, INT8, INT16, FLOAT)}
    rewrites = (
        fold_ranks,
        *Embedded.rewrites,
        clamps_to_bounds,
        tiles_to_joins,
        split_long_joins,
        split_deep_transposes,
        pad_before_batching,
        _refuse_missing_operators,
    )
    export_rewrites = (
        expanding(GELU=(DType.int8, DType.float32)),
        drop_flattening,
        unsigned_through_int8,
    )

    def __init__(self) -> None:
        self.runtime = Micro() if find_spec("tflite_micro") else ReferenceKernels()

    def run(self, run: Any) -> Artifacts:
        run.depends_on(isinstance(self.runtime, Micro) and metadata.version("tflite-micro"))
        return super().run(run)

    def kernel(self, op: Operator, mode: Mode) -> Kernel | None:
        if op.code == "FULLY_CONNECTED" and mode.weights is DType.int4:
            grid = op.weights.grid if op.weights.is_quantized else None
            if len(grid.scale) > 1 if grid else mode.granularity is Granularity.channel:
                return None  # This kernel takes 4-bit weights only with one scale.
        return super().kernel(op, mode)

    def export(self, model: Model) -> Model:
        return with_plan(super().export(model))
