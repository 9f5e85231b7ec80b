"""Reads `model.input_shapes` and `model.batch_size`."""

import math
from typing import Any

from pipeline.engine.static_shapes import Shape, with_input_shapes
from pipeline.errors import UserError, some
from pipeline.graph import Model, Tensor

MOST_ELEMENTS = 2**28
_FORMS = (
    "Give one shape for each input, as in [[1,224,224,3]], or by name, as in {x:[1,224,224,3]}."
)


def with_fixed_sizes(model: Model, given: Any, batch: int | None) -> Model:
    """Return the model with the dynamic sizes that the two keys fix, or raise a `UserError`."""
    shapes = _batched(model, batch)
    shapes |= {tensor: _checked(tensor, shape) for tensor, shape in _by_input(model, given).items()}
    if not any(tensor.is_dynamic for tensor in shapes):
        return model
    if any(tensor.is_quantized for tensor in model.activations):
        raise UserError("The sizes of a quantized model cannot be fixed. Give its float original.")
    if huge := [t.name for t, shape in shapes.items() if math.prod(shape) > MOST_ELEMENTS]:
        raise UserError(f"The input {huge[0]!r} would have more than {MOST_ELEMENTS:,} elements.")
    try:
        return with_input_shapes(model, shapes)
    except UserError as error:
        wanted = some(f"{tensor.name!r} {list(shape)}" for tensor, shape in shapes.items())
        raise UserError(
            f"The model does not run with the input shapes {wanted}. {error}"
        ) from error


def _batched(model: Model, batch: int | None) -> dict[Tensor, Shape]:
    """The shapes of the inputs whose only dynamic size is their first."""
    if batch is not None and batch < 1:
        raise UserError(f"model.batch_size is {batch}. Give 1 or more, or null.")
    if any(tensor.is_quantized for tensor in model.activations):
        return {}  # A preset sets the batch, and must still take such a model for its other jobs.
    return {
        tensor: (batch, *tensor.shape[1:])
        for tensor in model.main.inputs
        if batch and (sizes := tensor.shape_signature) and len(sizes) > 1
        if sizes[0] == -1 and -1 not in sizes[1:]
    }


def _by_input(model: Model, given: Any) -> dict[Tensor, Any]:
    inputs = model.main.inputs
    if given is None:
        return {}
    if isinstance(given, dict):
        return {_named(model, str(name)): shape for name, shape in given.items()}
    if isinstance(given, list) and given and all(isinstance(size, int) for size in given):
        given = [given]
    if not isinstance(given, list) or len(given) != len(inputs):
        raise UserError(f"model.input_shapes is {given!r}, for {len(inputs)} input(s). {_FORMS}")
    return {t: shape for t, shape in zip(inputs, given, strict=True) if shape is not None}


def _named(model: Model, name: str) -> Tensor:
    """The input that has this name as a tensor, or in a signature."""
    names = {tensor.name: tensor for tensor in model.main.inputs}
    for signature in model.signatures:
        inputs = model.graphs[signature.graph].inputs
        names |= {key: inputs[at] for key, at in signature.inputs.items() if key not in names}
    if name not in names:
        raise UserError(f"model.input_shapes: no input is named {name!r}. There are {some(names)}.")
    return names[name]


def _checked(tensor: Tensor, shape: Any) -> Shape:
    sizes = list(tensor.shape_signature or tensor.shape)
    fits = isinstance(shape, list) and len(shape) == len(sizes)
    if not fits or not all(
        type(new) is int and new > 0 and old in (-1, new)
        for old, new in zip(sizes, shape, strict=True)
    ):
        raise UserError(
            f"model.input_shapes gives {shape!r} for {tensor.name!r}, whose shape is {sizes}. "
            "Give that list with a positive number in place of each -1."
        )
    return tuple(shape)
