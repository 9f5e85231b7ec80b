"""Drives TFLM's own interpreter. It can crash, so all of this runs in a child process."""

import os
from contextlib import suppress

import numpy as np

from pipeline.graph import Array
from pipeline.targets.tflm.arena import ALIGNMENT


class Interpreter:
    """Runs a file that has this many outputs, in an arena of this size."""

    def __init__(self, content: bytes, *, outputs: int, arena_bytes: int, stateful: bool) -> None:
        self.content, self.outputs = content, outputs
        self.arena_bytes, self.stateful = arena_bytes, stateful
        self._load()

    def _load(self) -> None:
        from tflite_micro import runtime

        self.micro = runtime.Interpreter.from_bytes(self.content, arena_size=self.arena_bytes)

    def run(self, inputs: list[Array], resume: bool) -> list[Array]:
        if self.stateful and not resume:  # Only a new interpreter resets resource variables.
            self._load()
        for index, values in enumerate(inputs):
            self.micro.set_input(np.require(values, requirements="C"), index)
        self.micro.invoke()
        return [self.micro.get_output(index) for index in range(self.outputs)]


def smallest_arena(content: bytes, ample: int, inputs: list[Array] | None) -> int:
    """Find the smallest arena in which a file loads, and runs on `inputs` if they are given.

    That can be more than TFLM records as used, since planning takes space too.
    """

    def attempt(size: int, inputs: list[Array] | None) -> None:
        loaded = Interpreter(content, outputs=0, arena_bytes=size, stateful=False)
        if inputs is not None:
            loaded.run(inputs, resume=True)

    def fits(size: int, inputs: list[Array] | None = None) -> bool:
        if process := os.fork():  # An arena that is too small can end in a crash.
            return os.waitpid(process, 0)[1] == 0
        with suppress(Exception):
            attempt(size, inputs)
            os._exit(0)
        os._exit(1)

    def least(low: int, inputs: list[Array] | None) -> int:
        high = ample // ALIGNMENT
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if fits(ALIGNMENT * middle, inputs) else (middle, high)
        return ALIGNMENT * high

    attempt(ample, None)
    size = least(0, None)
    # Running is slow and seldom needs more. Inputs that fail in any arena prove nothing.
    if inputs is None or fits(size, inputs) or not fits(ample, inputs):
        return size
    return least(size // ALIGNMENT, inputs)
