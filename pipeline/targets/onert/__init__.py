"""onert, Samsung's CPU runtime for Circle files."""

from typing import Any, Self

from pipeline.errors import UserError, some
from pipeline.graph import DType, Format, Granularity, Model
from pipeline.graph.mode import UINT8
from pipeline.stage import Artifacts
from pipeline.targets.blocks import GGML_KERNELS, GGML_LEVELS
from pipeline.targets.kernel import Kernel, merged, rows
from pipeline.targets.onert.rewrites import LAST_TOUCHES, rounding_once
from pipeline.targets.onert.runtime import OnertRuntime
from pipeline.targets.onert.support import KERNELS, obstacle
from pipeline.targets.target import Target
from pipeline.targets.verify import verify

_NUDGED = rows("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED", Kernel(adjust=rounding_once), UINT8)


class Onert(Target):
    """This target writes uint8 Circle files, and refuses operators that onert cannot run."""

    name = "onert"
    format = Format.circle
    runtimes = "onert's CPU back end"
    kernels = merged(KERNELS, GGML_KERNELS)
    levels = {8: UINT8, **GGML_LEVELS}
    granularities = {DType.uint8: (Granularity.layer,)}
    io_types = DType.float32, DType.uint8
    runtime = OnertRuntime()
    export_rewrites = LAST_TOUCHES
    keeps_pools = widens_pools = True  # circle-interpreter crashes on a uint8 MEAN.

    def run(self, run: Any) -> Artifacts:
        run.depends_on(self.runtime.name)
        return super().run(run)

    def configured(self, *, one_compatible: bool, tied_max_pool: bool) -> Self:
        return self if one_compatible else self.with_kernels(_NUDGED)

    def check_model(self, model: Model) -> None:
        if refused := [f"{op} ({why})" for op in model.operators if (why := obstacle(op))]:
            raise UserError(
                f"onert cannot compute {len(refused)} of the model's operators, even in float32: "
                f"{some(refused, 4)}. Replace them, or use target=litert."
            )

    def check_requantized(self, model: Model) -> None:
        verify(model.operators, self, "Quantize the float original in its place.")
