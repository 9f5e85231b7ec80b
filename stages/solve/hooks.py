"""What solvers report to: ONE's dumps, the progress bar, or a user's own hook."""

import math
from collections.abc import Callable
from contextlib import ExitStack

from pipeline.formats.flatbuffer.writer import write_model
from pipeline.graph import Model
from pipeline.plan.recipe import Layers
from pipeline.plan.scheme import Scheme
from pipeline.run.context import Run, log
from pipeline.util.files import replacing
from pipeline.util.progress import bar


class Hook:
    """Watches a solver. Errors are MAE on the calibration samples, or NaN if none is measured."""

    def begin_solver(self, narrow_error: float, wide_error: float) -> None:
        """Receive the errors with every free layer narrow, and with every one wide."""

    def begin_iteration(self) -> None: ...

    def quantized(self, build: Callable[[], Model]) -> None:
        """`build` gives the iteration's integer model."""

    def end_iteration(self, layers: Layers, error: float) -> None: ...

    def end_solver(self, layers: Layers, error: float) -> None: ...


class DumpingHook(Hook):
    """Writes circle-mpqsolver's files under solver/, and the steps into result.json."""

    def __init__(self, run: Run, scheme: Scheme, model_path: str, *, models: bool) -> None:
        self.run, self.scheme, self.model_path, self.models = run, scheme, model_path, models
        self.step = 0
        self.lines: list[str] = []

    def error(self, label: object, error: float) -> None:
        if not math.isnan(error):
            self.lines.append(f"{label} {error:g}\n")
            self.run.write("solver/errors.mpq.txt", "".join(self.lines))

    def layers(self, name: str, layers: Layers) -> None:
        text = self.scheme.layer_config(layers, self.model_path)
        self.run.write(f"solver/{name}.mpq.json", text)

    def begin_solver(self, narrow_error: float, wide_error: float) -> None:
        self.error("Q8", narrow_error)
        self.error("Q16", wide_error)

    def begin_iteration(self) -> None:
        self.step += 1

    def quantized(self, build: Callable[[], Model]) -> None:
        if self.models:
            model = build()
            name = f"solver/quantized_{self.step}.mpq{model.format.value}"
            (self.run.directory / name).parent.mkdir(exist_ok=True)
            with replacing(self.run.directory / name) as partial:
                write_model(model, partial)

    def end_iteration(self, layers: Layers, error: float) -> None:
        self.error(self.step, error)
        self.layers(f"Configuration_{self.step}", layers)

    def end_solver(self, layers: Layers, error: float) -> None:
        self.error("FINAL", error)
        self.layers("FinalConfiguration", layers)


class ProgressHook(Hook):
    def __init__(self, closing: ExitStack) -> None:
        self.closing = closing
        self.advance: Callable[[], None] = lambda: None

    def begin_solver(self, narrow_error: float, wide_error: float) -> None:
        self.advance = self.closing.enter_context(bar("search", None))

    def end_iteration(self, layers: Layers, error: float) -> None:
        log.debug("%d layers set: MAE %g", len(layers), error)
        self.advance()
