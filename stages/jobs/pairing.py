"""Gives another tool's quantized model the inputs and outputs of its float original."""

from dataclasses import replace

from pipeline.errors import UserError, some
from pipeline.graph import Model, Tensor
from pipeline.graph.builder import Builder


def paired_with(quantized: Model, model: Model) -> Model:
    """Make `quantized` take the samples of `model`, and give its outputs in that model's order."""
    b, inputs = Builder(), []
    for ours, theirs in zip(model.main.inputs, _paired(model, quantized, "inputs"), strict=True):
        takes_reals = theirs.is_float or theirs.is_quantized
        if (not takes_reals if ours.is_float else ours.dtype is not theirs.dtype) or (
            _sizes(ours) != _sizes(theirs)
        ):
            raise UserError(
                f"job.quantized_path: the samples of the float model's input {ours} do not fit "
                f"{theirs}. Give the float model that it was made from."
            )
        inputs.append(theirs)
        if ours.shape != theirs.shape:
            inputs[-1] = replace(theirs, shape=ours.shape, shape_signature=None)
            b.reshape(inputs[-1], theirs.shape, into=theirs)
    graph = replace(
        quantized.main,
        inputs=tuple(inputs),
        outputs=tuple(_paired(model, quantized, "outputs")),
        operators=(*b.operators, *quantized.main.operators),
    )
    return quantized.calling(graph)


def _sizes(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape if size != 1]


def _signature_names(model: Model, side: str) -> list[str]:
    count = len(getattr(model.main, side))
    if len(model.signatures) != 1:
        return [""] * count
    names = {position: name for name, position in getattr(model.signatures[0], side).items()}
    return [names.get(position, "") for position in range(count)]


def _paired(model: Model, quantized: Model, side: str) -> list[Tensor]:
    """Pair inputs or outputs by signature name, then by tensor name, then by size in order."""
    ours, theirs = getattr(model.main, side), getattr(quantized.main, side)
    marks = [
        (_signature_names(m, side), [t.name for t in tensors], [t.size or -1 for t in tensors])
        for m, tensors in ((model, ours), (quantized, theirs))
    ]
    pairs: dict[int, int] = {}
    for wanted, offered in zip(*marks, strict=True):
        for i, mark in enumerate(wanted):
            free = (
                j for j, other in enumerate(offered) if other == mark and j not in pairs.values()
            )
            if mark and i not in pairs and (j := next(free, None)) is not None:
                pairs[i] = j
    if not len(ours) == len(theirs) == len(pairs):
        raise UserError(
            f"job.quantized_path: its {side} are {some(theirs)}, but the float model's are "
            f"{some(ours)}. Give the float model that it was made from."
        )
    return [theirs[pairs[i]] for i in range(len(ours))]
