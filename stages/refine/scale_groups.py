"""Follows each channel from the operators that make it to the operators that read it.

A scale group is a set of channels, in any number of tensors, that can only be scaled together. It
runs through operators that commute with a positive factor, and any other operator fixes it.
"""

from collections.abc import Mapping

import numpy as np

from pipeline.analysis.range_clamping import MASK_FACTOR
from pipeline.analysis.weights import is_gate, sole_users
from pipeline.graph import Array, Model, Operator, Tensor, Trait
from pipeline.graph.operator import Activation

FIXED = 0
SMOOTHING = "smoothing_factors"
"""The name of a wide MUL's constant, which can take up any factors on both its sides."""
_LINEAR = (Activation.NONE, Activation.RELU)


class ScaleGroups:
    """Numbers the scale groups of a model. Group FIXED holds the channels that cannot scale."""

    def __init__(self, model: Model, measured: set[Tensor], rooms: Mapping[Tensor, Array]) -> None:
        """`rooms` gives the largest factor of each channel of the RELU6s that may be scaled."""
        self.rooms = rooms
        self.graph, self.measured, self.own = model.main, measured, sole_users(model)
        self.parents = [FIXED]
        self.ids: dict[Tensor, Array] = {}
        """The group of each channel. A tensor that is not here is fixed."""
        self.absorbing: list[Operator] = []
        """The operators whose constants take up the factors."""
        self.quotients: dict[Tensor, tuple[Tensor, Tensor]] = {}
        """Each of these gates takes the factors of a product over those of its other operand."""
        for op in self.graph.operators:
            self.follow(op)
        self.fix(*self.graph.outputs)
        roots = np.array([self.root(group) for group in range(len(self.parents))])
        merged = {tensor: roots[ids] for tensor, ids in self.ids.items()}
        self.ids = {tensor: ids for tensor, ids in merged.items() if ids.any()}

    def spread(self, factors: Array) -> dict[Tensor, Array]:
        """Turn a factor for each group into one for each channel of the tensors that change."""
        scales = {tensor: factors[ids] for tensor, ids in self.ids.items()}
        for tensor, pair in self.quotients.items():
            product, operand = (factors[self.of(t)] for t in pair)
            scales[tensor] = product / operand
        return scales

    def ceilings(self) -> Array:
        """The largest factor of each group."""
        largest = np.full(len(self.parents), np.inf)
        for tensor, room in self.rooms.items():
            np.minimum.at(largest, self.of(tensor), room)
        return largest

    def root(self, group: int) -> int:
        while self.parents[group] != group:
            self.parents[group] = self.parents[self.parents[group]]
            group = self.parents[group]
        return group

    def fresh(self, count: int) -> Array:
        start = len(self.parents)
        self.parents += range(start, start + count)
        return np.arange(start, start + count)

    def of(self, tensor: Tensor) -> Array:
        return self.ids.get(tensor, np.full(tensor.shape[-1:] or 1, FIXED))

    def join(self, first: Array, second: Array) -> None:
        for pair in zip(first.tolist(), second.tolist(), strict=True):
            low, high = sorted(map(self.root, pair))
            self.parents[high] = low

    def fix(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            if tensor in self.ids:
                self.join(self.ids[tensor], np.full_like(self.ids[tensor], FIXED))

    def follow(self, op: Operator) -> None:
        ids = self.through(op) if len(op.outputs) == 1 and op.outputs[0].shape else None
        if ids is None or len(ids) != op.outputs[0].shape[-1]:
            self.fix(*op.operands)
            return
        result = op.outputs[0]
        self.ids[result] = ids
        if result in self.rooms:
            full = ids[self.rooms[result] < 1]
            self.join(full, np.full_like(full, FIXED))
        elif result not in self.measured or op.activation not in _LINEAR:
            self.fix(result)

    def through(self, op: Operator) -> Array | None:
        """The groups of an operator's output, or None if it fixes those of its inputs."""
        if not op.operands:
            return None
        first, channels = op.operands[0], op.outputs[0].shape[-1]
        if op in self.own:
            operand = op.data_input
            if op.code == "FULLY_CONNECTED" and operand.shape[-1:] != op.weights.shape[-1:]:
                self.fix(operand)
            self.absorbing.append(op)
            return self.fresh(channels)
        if op.code in ("ADD", "SUB", "MUL"):
            return self.binary(op, channels)
        if op.code == "CONCATENATION":
            if op.option("axis", 0) % len(first.shape) == len(first.shape) - 1:
                return np.concatenate([self.of(tensor) for tensor in op.operands])
            for tensor in op.operands[1:]:
                self.join(self.of(first), self.of(tensor))
            return self.of(first)
        if op.has(Trait.RESHAPES) and first.shape:
            repeats, rest = divmod(channels, first.shape[-1] or 1)
            return None if rest else np.tile(self.of(first), repeats)
        if not all(tensor.is_constant for tensor in op.operands[1:]):
            return None
        if op.code == "PAD":
            before, after = op.operands[1].values[-1]
            return np.concatenate([self.fresh(before), self.of(first), self.fresh(after)])
        if op.has(Trait.REDUCES) and op.has(Trait.SCALES):
            axes = op.operands[1].values.ravel() % len(first.shape)
            return None if len(first.shape) - 1 in axes else self.of(first)
        return self.of(first) if op.has(Trait.SCALES) else None

    def binary(self, op: Operator, channels: int) -> Array | None:
        flowing = [tensor for tensor in op.operands if not tensor.is_constant]
        whole = [tensor for tensor in flowing if tensor.shape[-1:] == (channels,)]
        if not whole:
            return None
        if len(flowing) == 1:
            other = next(tensor for tensor in op.operands if tensor.is_constant)
            if other.name == SMOOTHING:
                self.absorbing.append(op)
                return self.fresh(channels)
            if op.code == "MUL" and (other.shape[-1:] != (channels,) or self.of(whole[0]).any()):
                return self.of(whole[0])
            is_mask = not np.abs(other.values).max(initial=0) < MASK_FACTOR
            if other.shape[-1:] != (channels,) or is_mask:
                return None
            # A factor for each channel, such as a LayerNorm's, starts new groups.
            self.absorbing.append(op)
            return self.fresh(channels) if op.code == "MUL" else self.of(whole[0])
        if op.code != "MUL":
            if len(whole) < 2:
                return None
            self.join(*map(self.of, whole))
            return self.of(whole[0])
        carrier = max(whole, key=lambda tensor: (not self.bounded(tensor), tensor.size))
        other = flowing[flowing[0] is carrier]
        self.fix(other)
        if other is not carrier and other in whole and self.is_free_gate(other):
            self.quotients[other] = op.outputs[0], carrier
            return self.fresh(channels)
        return self.of(carrier)

    def is_free_gate(self, tensor: Tensor) -> bool:
        """Whether a tensor's maker can give it any factors, and only one operator would notice."""
        op = self.graph.producer.get(tensor)
        if op is None or op not in self.own or tensor not in self.measured:
            return False
        linear = is_gate(op) and op.activation is Activation.NONE
        return linear and self.graph.sole_consumer(tensor) is not None

    def bounded(self, tensor: Tensor) -> bool:
        """Whether a tensor looks like a gate, whose scale is not free."""
        op = self.graph.producer.get(tensor)
        return op is None or op.has(Trait.BOUNDED) or op.activation is Activation.RELU6
