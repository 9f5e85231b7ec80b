"""Says which shapes and values each input of a model takes from a data set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from pipeline.errors import UserError
from pipeline.graph import Array, DType, Model, Tensor

Shape = tuple[int, ...]


class Unfit(Exception):
    """One sample does not fit the model. The message is worded to follow the sample's name."""


@dataclass(frozen=True, eq=False)
class Input:
    """Checks and converts the values for one input of the graph with the index `graph`."""

    tensor: Tensor
    graph: int
    aliases: tuple[tuple[str, str], ...]
    """Each pair is the key of a signature that has this input, and the input's name there."""

    def __str__(self) -> str:
        return f"input {self.tensor.name!r}"

    @property
    def shape(self) -> Shape:
        """The shape has -1 for each dynamic dimension."""
        return self.tensor.shape_signature or self.tensor.shape

    @property
    def dtype(self) -> DType:
        """The samples have this type. A quantized input takes real values."""
        return DType.float32 if self.tensor.is_quantized else self.tensor.dtype

    def fits(self, shape: Shape) -> bool:
        return full_shape(shape, self.shape) is not None

    def one_row(self) -> "Input":
        """Return this input with a batch of one."""
        shape = 1, *self.shape[1:]
        return replace(self, tensor=replace(self.tensor, shape=shape, shape_signature=shape))

    def converted(self, values: Array) -> Array:
        """Give values that `checked` has passed this input's type and full shape."""
        shape, tensor = full_shape(values.shape, self.shape), self.tensor
        assert shape is not None
        values = values.reshape(shape)
        if tensor.grid and tensor.is_quantized and values.dtype.type is tensor.dtype.numpy.type:
            values = tensor.grid.real(values)
        return np.asarray(values, self.dtype.numpy, order="C")

    def checked(self, values: Array) -> Array:
        """Convert values, but refuse another shape, NaN, infinity and any lossy conversion."""
        if values.dtype.kind not in "biuf" and values.dtype != self.dtype.numpy:
            raise Unfit(f"has values of type {values.dtype} for {self}, which takes {self.dtype}.")
        if not self.fits(values.shape):
            raise Unfit(
                f"has the shape {list(values.shape)} for {self}, which takes {list(self.shape)}. "
                + self._shape_advice(values.shape)
            )
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            fault = "NaN" if np.isnan(values).any() else "infinity"
            mask = "" if fault == "NaN" else " In a mask, use a large finite value such as -1e9."
            raise Unfit(f"has {fault} in {self}. Mend the sample, or leave it out.{mask}")
        with np.errstate(all="ignore"):
            made = self.converted(values)
        if values.dtype != made.dtype:
            given, kept = values.reshape(-1), made.reshape(-1)
            lost = ~np.isfinite(kept) if made.dtype.kind in "fc" else given != kept
            if lost.any():
                raise Unfit(
                    f"has the value {given[lost.argmax()]} for {self}, which its type "
                    f"{self.dtype} cannot hold. Save the samples as {self.dtype}."
                )
        return made

    def _shape_advice(self, shape: Shape) -> str:
        if len(shape) >= 3:
            *batch, a, b, c = shape
            if self.fits((*batch, b, c, a)):
                return "Move the channel axis to the end."
            if self.fits((*batch, c, a, b)):
                return "Move the channel axis before the height."
        return "Give each sample that shape, with or without the batch axis."


@lru_cache(maxsize=1024)
def full_shape(given: Shape, wanted: Shape) -> Shape | None:
    """Make `given` fit `wanted` by a batch or channel axis of size 1, or return None."""
    tries = [given, (1, *given)]
    if given[:1] == (1,):
        tries.append(given[1:])
    if len(wanted) == 4:
        tries += [(*given, 1), (1, *given, 1)]
    for shape in tries:
        if len(shape) == len(wanted) and all(
            size == want or want < 0 < size for size, want in zip(shape, wanted, strict=True)
        ):
            return shape
    return None


class Inputs(list[Input]):
    """Lists the inputs of all entry graphs, in the order of a sample."""

    def __init__(self, model: Model, note: Callable[[str], None] = lambda _: None) -> None:
        self.model, self.note = model, note
        for graph in model.entries:
            signatures = [signature for signature in model.signatures if signature.graph == graph]
            for position, tensor in enumerate(model.graphs[graph].inputs):
                aliases = tuple(
                    (signature.key, name)
                    for signature in signatures
                    for name, at in signature.inputs.items()
                    if at == position
                )
                self.append(Input(tensor, graph, aliases))
        if not self:
            raise UserError("The model has no inputs, so it takes no samples. Set data.path=null.")
        if odd := [item for item in self if item.dtype is DType.other]:
            raise UserError(f"The model's {odd[0]} is not numeric, so no data set can feed it.")

    @property
    def one_each(self) -> bool:
        """Tell whether each entry graph has one input, so that one array makes a sample."""
        return len({item.graph for item in self}) == len(self)

    def rows_per_sample(self, shapes: Sequence[Shape]) -> int:
        """Return the model's fixed batch size if these shapes are single rows of it, else 1."""
        batches = {item.shape[:1] for item in self}
        [batch] = batches.pop() or [1]
        pairs = zip(self, shapes, strict=True)
        rows = all(item.one_row().fits(shape) and not item.fits(shape) for item, shape in pairs)
        return batch if rows and batch > 1 and not batches else 1
