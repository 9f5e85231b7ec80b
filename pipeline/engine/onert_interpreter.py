"""Drives onert. It runs in a child process, so it imports nothing heavy."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.latency import least_seconds

Arrays = Sequence[NDArray[Any]]


class OnertInterpreter:
    """Runs a Circle file on onert's CPU back end, through the API that takes uint8 inputs too."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.shapes: list[tuple[int, ...]] | None = None
        self.session: Any = None

    def run(self, inputs: Arrays, resume: bool = False) -> Arrays:
        # A session that is resized later leaves its per-channel kernels unprepared.
        if (shapes := [values.shape for values in inputs]) != self.shapes:
            self.session, self.shapes = self._prepared(shapes), shapes
        self.inputs = [np.array(values, order="C") for values in inputs]  # onert keeps pointers.
        for index, values in enumerate(self.inputs):
            self.session.set_input(index, values)
        self.session.run()
        return [np.array(self.session.get_output(i)) for i in range(self.session.output_size())]

    def _prepared(self, shapes: list[tuple[int, ...]]) -> Any:
        os.environ["NUM_THREADS"] = "1"  # onert reads it, and this process is its own.
        from onert.native.libnnfw_api_pybind import infer, prepare_config

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.circle")
            path.write_bytes(self.content)
            session = infer.nnfw_session(str(path), "cpu")
        for index, shape in enumerate(shapes):
            info = session.input_tensorinfo(index)
            if tuple(info.dims[: info.rank]) != shape:  # The call fails on any uint8 input.
                info.rank, info.dims = len(shape), list(shape)
                session.set_input_tensorinfo(index, info)
        session.set_prepare_config(prepare_config.ENABLE_INTERNAL_OUTPUT_ALLOC)
        session.prepare()
        return session


def seconds_of(runs: Sequence[tuple[bytes, Arrays]], seconds_each: float) -> list[float]:
    """The time of one run of each file on its inputs."""
    interpreters = [OnertInterpreter(content) for content, _ in runs]
    for interpreter, (_, inputs) in zip(interpreters, runs, strict=True):
        interpreter.run(inputs)
    return least_seconds([interpreter.session.run for interpreter in interpreters], seconds_each)
