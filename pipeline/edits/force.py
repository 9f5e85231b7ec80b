"""ForceQuantParam and CopyQuantParam: grids that the user chooses."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pipeline.edits.edit import Edit
from pipeline.edits.regrid import regrid
from pipeline.errors import UserError, some, suggestion
from pipeline.graph import Grid, Model, Tensor, Trait
from pipeline.targets import Target

_FLOAT32 = np.finfo(np.float32)


class _Names:
    """Finds integer tensors by name. A float input or output stands for its integer form."""

    def __init__(self, model: Model) -> None:
        self.all = {tensor.name: tensor for tensor in model.tensors}
        self.integers: dict[str, list[Tensor]] = {}
        for tensor in model.tensors:
            if tensor.is_quantized:
                self.integers.setdefault(tensor.name, []).append(tensor)
        for op in model.operators:
            ends = (op.operands[0], op.outputs[0]) if op.has(Trait.CONVERTS) else ()
            for real, integer in zip(ends, reversed(ends), strict=True):
                if real.is_float and integer.is_quantized:
                    self.integers.setdefault(real.name, [integer])

    def unknown(self, key: str, name: str) -> UserError:
        return UserError(
            f"quantize.{key}: no tensor is named {name!r}.{suggestion(name, self.all)} "
            "job=operators lists the layers' outputs."
        )

    def find(self, key: str, name: str) -> list[Tensor]:
        if name not in self.all:
            raise self.unknown(key, name)
        if name not in self.integers:
            raise UserError(
                f"quantize.{key}: {name!r} is {self.all[name].dtype} and has no scale. Name a "
                "quantized tensor; quantize.then runs this algorithm after QuantizeWithMinMax."
            )
        return self.integers[name]


class _Regridding(Edit):
    """An edit that gives named tensors new grids. Its fields are parallel lists."""

    def check(self, model: Model, *, first: bool) -> None:
        counts = [len(values) for values in vars(self).values()]
        if len(set(counts)) > 1 or not counts[0]:
            raise UserError(
                f"{type(self).__name__} needs lists of one length, not empty, in "
                f"{', '.join(f'quantize.{key}' for key in vars(self))}. They have {some(counts)}."
            )
        names = _Names(model)
        for key in (key for key in vars(self) if key.endswith("names")):
            for name in getattr(self, key):
                if first:
                    names.find(key, name)
                elif not _derives_from(name, names):
                    raise names.unknown(key, name)

    def chosen(self, names: _Names) -> dict[Tensor, Tensor]:
        """Each tensor that the user named, with its new grid."""
        raise NotImplementedError

    def apply(self, model: Model, target: Target, note: Callable[[str], None]) -> Model:
        result, followers = regrid(model, self.chosen(_Names(model)), target)
        if followers:
            note(f"{some(followers, 4)} followed the new scales of {type(self).__name__}.")
        return result


def _derives_from(name: str, names: _Names) -> bool:
    """Earlier algorithms name what they add after a tensor, as in `conv_Quantize`."""
    ends = [at for at, letter in enumerate(name) if letter in "_/"]
    return any(name[:end] in names.all for end in (len(name), *ends))


@dataclass(frozen=True)
class ForceQuantParam(_Regridding):
    """This edit gives each named tensor the scale and the zero point that the user lists."""

    tensor_names: list[str]
    scales: list[float]
    zero_points: list[int]

    def check(self, model: Model, *, first: bool) -> None:
        super().check(model, first=first)
        names = self.tensor_names
        if len(set(names)) < len(names):
            raise UserError(f"quantize.tensor_names repeats a name: {some(names)}.")
        for scale in self.scales:
            if not float(_FLOAT32.tiny) <= scale <= float(_FLOAT32.max):
                raise UserError(f"quantize.scales holds {scale}. Give positive float32 numbers.")

    def chosen(self, names: _Names) -> dict[Tensor, Tensor]:
        chosen = {}
        for name, scale, zero in zip(self.tensor_names, self.scales, self.zero_points, strict=True):
            for tensor in names.find("tensor_names", name):
                low, high = tensor.dtype.limits
                if not low <= zero <= high:
                    raise UserError(
                        f"quantize.zero_points gives {zero} to {name!r}, which is {tensor.dtype}. "
                        f"Use {f'{low} to {high}' if tensor.dtype.bits == 8 else 0}."
                    )
                grid = Grid.of(tensor.dtype, scale, zero)
                chosen[tensor] = replace(tensor, grid=grid, recorded=None)
        return chosen


@dataclass(frozen=True)
class CopyQuantParam(_Regridding):
    """This edit gives each destination tensor the grid of the tensor that it is paired with."""

    src_tensor_names: list[str]
    dst_tensor_names: list[str]

    def chosen(self, names: _Names) -> dict[Tensor, Tensor]:
        """Copy pair by pair, so that each sees what those before it copied."""
        chosen: dict[Tensor, Tensor] = {}
        for origin, name in zip(self.src_tensor_names, self.dst_tensor_names, strict=True):
            donor, *others = (chosen.get(t, t) for t in names.find("src_tensor_names", origin))
            if any(other.grid != donor.grid for other in others):
                raise UserError(
                    f"quantize.src_tensor_names: {1 + len(others)} tensors with different scales "
                    f"are named {donor.name!r}. Give the scale itself with ForceQuantParam."
                )
            for tensor in names.find("dst_tensor_names", name):
                grid = _copied_grid(donor, tensor)
                chosen[tensor] = replace(tensor, grid=grid, recorded=donor.recorded)
        return chosen


def _copied_grid(donor: Tensor, tensor: Tensor) -> Grid:
    """Return the donor's grid, laid along the other tensor's channel axis."""
    assert donor.grid and tensor.grid
    scales = len(donor.grid.scale)
    if donor.dtype is not tensor.dtype or scales not in (1, len(tensor.grid.scale)):
        raise UserError(
            f"CopyQuantParam cannot copy from {donor.name!r} ({donor.grid}) to {tensor.name!r} "
            f"({tensor.grid}). Name tensors of one type and channel count, or use ForceQuantParam."
        )
    return replace(donor.grid, axis=tensor.grid.axis if scales > 1 else 0)
