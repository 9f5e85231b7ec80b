"""Runs results on TFLM, or without it on the LiteRT kernels that it follows."""

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.analysis.control_flow import is_stateful
from pipeline.engine.remote import RemoteSession, refusal
from pipeline.engine.session import Session
from pipeline.errors import UserError, installing
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.formats.samples import Samples
from pipeline.graph import Model, Tensor
from pipeline.targets.runtime import Firmware, Runtime, zeros_for
from pipeline.targets.tflm import arena, interpreter
from pipeline.targets.tflm.operators import resolver_methods
from pipeline.util.child import ChildFailure, in_child

FILE = "firmware.tflite"
_CANNOT = "TFLM cannot run the model"


class ReferenceSession(Session):
    """Runs a model of static shapes on LiteRT's reference kernels."""

    def _allocated(self, shapes: list[tuple[int, ...]], *, delegate: bool = True) -> Any:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        made = Interpreter(
            **self._file,
            num_threads=self._threads,
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        )
        made.allocate_tensors()
        return made


class ReferenceKernels(Runtime):
    """Stands in for TFLM where it is not installed."""

    name = "LiteRT's reference kernels"
    is_simulated = False
    measures = ("arena_bytes",)

    def load(self, model: Model) -> Session:
        return ReferenceSession(model)

    def check(
        self, path: Path, result: Model, reference: Model, samples: Samples | None
    ) -> str | None:
        return (
            "TFLM is not installed, so the result was run on LiteRT's reference kernels and its "
            f"arena is an estimate. {installing('tflm')}"
        )

    def footprint(self, result: Model) -> dict[str, int]:
        return {"arena_bytes": arena.estimated_bytes(result)}

    def firmware(self, result: Model) -> Firmware:
        size = self.footprint(result)["arena_bytes"]
        return Firmware(FILE, serialize(stripped(result)), resolver_methods(result), size, True)


class Micro(ReferenceKernels):
    """TFLM's own interpreter, with its reference kernels."""

    name = "TFLM"

    def load(self, model: Model) -> Session:
        start = partial(
            interpreter.Interpreter,
            outputs=len(model.main.outputs),
            arena_bytes=_ample_bytes(model),
            stateful=is_stateful(model),
        )
        return RemoteSession(self.name, start, serialize(arena.with_plan(model)), model.main)

    def check(
        self, path: Path, result: Model, reference: Model, samples: Samples | None
    ) -> str | None:
        """Many kernels refuse a type only when they run, so even without samples they must."""
        if samples or len(result.graphs) == 1:
            sample = samples[0] if samples else zeros_for(result.main)
            own, small = (self.load(model).run(sample) for model in (result, stripped(result)))
            if [x.tobytes() for x in own] != [x.tobytes() for x in small]:
                raise UserError(f"On TFLM, {FILE} gives other outputs than the model does.")
        return None

    def footprint(self, result: Model) -> dict[str, int]:
        return {"arena_bytes": _smallest_arena(result)}

    def firmware(self, result: Model) -> Firmware:
        return replace(super().firmware(result), arena_is_estimate=False)


def _ample_bytes(model: Model) -> int:
    return arena.aligned(2**20 + 16 * sum(tensor.bytes for tensor in model.tensors))


@lru_cache(1)
def _smallest_arena(model: Model) -> int:
    # A loop might not end on made-up inputs.
    inputs = [np.zeros(t.shape, t.dtype.numpy) for t in model.main.inputs]
    arguments = (
        serialize(stripped(model)),
        _ample_bytes(model),
        None if model.graphs[1:] else inputs,
    )
    try:
        return int(in_child(interpreter.smallest_arena, *arguments)[0])
    except ChildFailure as failure:
        raise refusal(_CANNOT, failure) from failure


def stripped(model: Model) -> Model:
    """A model without what TFLM never reads: names, signatures, metadata, repeated zero points."""

    def bare(tensor: Tensor) -> Tensor:
        if (grid := tensor.grid) and np.ptp(grid.zero_point) == 0:
            grid = replace(grid, zero_point=grid.zero_point[:1])
        return replace(tensor, name="", grid=grid, recorded=None, shape_signature=None)

    graphs = model.rewired({tensor: bare(tensor) for tensor in model.tensors}).graphs
    plan = tuple(entry for entry in model.metadata if entry[0] == arena.METADATA)
    return Model(tuple(replace(graph, name="") for graph in graphs), model.format, metadata=plan)
