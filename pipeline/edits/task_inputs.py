"""Keeps a model with MediaPipe's metadata fit for the tasks that read it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pipeline.edits.edit import Edit
from pipeline.edits.regrid import regrid
from pipeline.errors import UserError
from pipeline.formats.flatbuffer.task_metadata import NAME, normalizations
from pipeline.graph import DType, Grid, Model
from pipeline.plan.scheme import Scheme
from pipeline.targets import Target


@dataclass(frozen=True)
class PixelInputs(Edit):
    """A task feeds a uint8 input plain pixels, so its grid must be the stated normalization."""

    grids: dict[int, Grid]
    """The grids by the input's position."""

    def apply(self, model: Model, target: Target, note: Callable[[str], None]) -> Model:
        inputs = model.main.inputs
        chosen = {inputs[at]: replace(inputs[at], grid=grid) for at, grid in self.grids.items()}
        for tensor in chosen.values():
            note(f"The input {tensor.name!r} is {tensor.grid}, as the metadata normalizes pixels.")
        return regrid(model, chosen, target)[0]


def task_edits(model: Model, scheme: Scheme) -> tuple[Edit, ...]:
    """Refuse input and output types that tasks reject, and return the edits that the rest need."""
    if scheme.one_compatible or not scheme.target.serves_tasks or NAME not in dict(model.metadata):
        return ()
    for tensor, dtype in zip(model.main.outputs, scheme.output_types, strict=True):
        if dtype is not tensor.dtype:
            raise _unfit("output_type", dtype, "most of which need float32 outputs")
    grids, stated = {}, normalizations(model)
    for at, (tensor, dtype) in enumerate(zip(model.main.inputs, scheme.input_types, strict=True)):
        if dtype is tensor.dtype:
            continue
        if dtype is not DType.uint8 or at not in stated:
            raise _unfit("input_type", dtype, "which feed float32, or uint8 to a normalized image")
        mean, std = stated[at]
        if {len(set(mean)), len(set(std))} != {1} or not (0 <= mean[0] <= 255 and std[0] > 0):
            raise _unfit("input_type", dtype, f"and no one scale gives mean {mean} and std {std}")
        grids[at] = Grid.of(dtype, 1 / std[0], round(mean[0]))
    return (PixelInputs(grids),) if grids else ()


def _unfit(key: str, dtype: DType, reason: str) -> UserError:
    return UserError(
        f"quantize.{key} is {dtype}, but the model has metadata for MediaPipe's tasks, {reason}. "
        "Use float32, or set quantize.follow_metadata=false if no task will load the result."
    )
