"""The modes that each weight of a language model may have, and the recipe that a choice gives."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pipeline.analysis.weights import address
from pipeline.formats.flatbuffer.writer import LEAST_SHARED, file_size
from pipeline.graph import FLOAT, DType, Grid, Mode, Operator, Tensor
from pipeline.language.program import Program
from pipeline.plan.recipe import Recipe
from pipeline.plan.weights import RoundedWeights, constant_bias

Modes = Mapping[int, Mode]
"""The mode of each weight, by its `address`."""


class Options:
    """A weight's uses, in all signatures, take one mode, so that the file holds it once."""

    def __init__(self, recipe: Recipe, length: int) -> None:
        self.recipe, self.uses = recipe, defaultdict[int, list[Operator]](list)
        # The file format tells a simulation whether kernels round their inputs.
        self.program = Program(replace(recipe.model, format=recipe.scheme.target.format), length)
        for op in recipe.weights:
            self.uses[address(op.inputs[min(op.matrices)] or op.weights)].append(op)
        self.modes = {key: self._modes(key) for key in self.program.weights if key in self.uses}
        """For each weight that the samples reach, its modes from the smallest to the largest."""

    def _modes(self, key: int) -> list[Mode]:
        recipe, uses, modes = self.recipe, self.uses[key], []
        pinned = [recipe.pins[op.layer] for op in uses if op.layer in recipe.pins]
        levels = (
            [max(pinned, key=lambda x: x.stored_bits)] if pinned else recipe.scheme.levels.values()
        )
        for wanted in levels:
            resolved = [
                recipe.resolve(op, wanted) for op in sorted(uses, key=lambda x: not x.layout)
            ]
            if len({mode.encoding for mode in resolved}) == 1:
                modes.append(resolved[0])
        asked = [mode for mode in dict.fromkeys(modes) if mode != FLOAT or FLOAT in levels]
        return sorted(asked or [FLOAT], key=lambda mode: self.bytes(key, mode))

    def usual(self, key: int) -> Mode:
        """The most exact of a weight's modes with the fewest bits, which most weights end up in."""
        return min(self.modes[key], key=lambda mode: (mode.weights.bits, -mode.stored_bits))

    def bytes(self, key: int, mode: Mode) -> float:
        """What a weight and its scales take. `file_size` has the rest."""
        weights = self.program.weights[key]
        rows = weights.shape[0] * (mode.weights.bits <= 8 and not mode.block)
        # Each tensor has a scale and a zero point for each row, but long lists of them are shared.
        grids = 4 * rows if rows >= LEAST_SHARED else 12 * rows * len(self.uses[key])
        return weights.size * mode.stored_bits / 8 + grids

    def layers(self, modes: Modes) -> dict[str, Mode]:
        """The mode of each layer. Weights that the samples do not reach get the widest level."""
        widest = max(self.recipe.scheme.levels.values(), key=lambda mode: mode.stored_bits)
        return {op.layer: modes.get(key, widest) for key, ops in self.uses.items() for op in ops}

    def recipe_with(self, modes: Modes, rounded: Mapping[int, Tensor]) -> Recipe:
        """The recipe in which each use of these weights has them."""
        weights = {
            (op, modes[key].encoding): RoundedWeights(
                replace(tensor, name=op.weights.name), constant_bias(op)
            )
            for key, tensor in rounded.items()
            for op in self.uses[key]
            if op.weights.shape == tensor.shape and not op.channel_axis
        }
        return replace(self.recipe, rounding=replace(self.recipe.rounding, weights=weights))

    def file_size(self, modes: Modes) -> int:
        """The size of a choice's file, found without rounding anything."""
        blanks = {
            key: _blank(self.program.weights[key], mode, serial)
            for serial, (key, mode) in enumerate(modes.items(), 1)
            if mode != FLOAT
        }
        return file_size(self.recipe_with(modes, blanks).build(self.layers(modes)))


def _blank(weights: Tensor, mode: Mode, serial: int) -> Tensor:
    """Weights of a mode's form that hold only a number, as equal ones would share their bytes."""
    dtype, digits = mode.weights, [int(bit) for bit in f"{serial:b}"[::-1]]
    data = np.zeros(weights.shape, dtype.numpy)  # Zeros take no memory until they are written.
    scale = np.zeros(weights.size // (mode.block or weights.shape[1]), np.float16)
    data.flat[: len(digits)] = scale.flat[: len(digits)] = digits
    grid = Grid.in_blocks(dtype, scale, mode.block) if mode.block else Grid.of(dtype, scale)
    return replace(weights, dtype=dtype, data=data, grid=None if dtype is DType.float16 else grid)
