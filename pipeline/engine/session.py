"""A model, ready to run on any thread."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.analysis.control_flow import has_variables, is_stateful
from pipeline.engine.failures import DELEGATE, failure
from pipeline.engine.simulation import lower
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.graph import Array, DType, Graph, Grid, Model, Operator, Tensor
from pipeline.graph.arithmetic import round_onto
from pipeline.graph.builder import Builder
from pipeline.util.workers import interruptibly

_starting = threading.Lock()
_FAULTS = RuntimeError, ValueError, MemoryError


class Session:
    """Runs a model on real values, whatever the types of its inputs and outputs."""

    def __init__(self, model: Model, *, delegate: bool = True, simulated: bool = False) -> None:
        """Run a LiteRT model as it is, on XNNPACK or on the built-in kernels."""
        graph = self.graph = model.main
        self._delegate, self._simulated = delegate, simulated
        self._loops = any(op.code == "WHILE" for op in model.operators)
        self._fetched = [t for t in dict.fromkeys(graph.outputs) if not t.is_constant]
        self._stateful, self._has_variables = is_stateful(model), has_variables(model)
        self._content = serialize(model.calling(replace(graph, outputs=tuple(self._fetched))))
        self._local = threading.local()

    @staticmethod
    def simulating(
        model: Model, graph: Graph | None = None, rounding: Mapping[Tensor, Grid] | None = None
    ) -> "Session":
        """Run any model, or one graph over its tensors, in float with rounding."""
        return Session(lower(model.calling(graph or model.main), rounding), simulated=True)

    def run(self, inputs: Sequence[Array], *, resume: bool = False) -> list[Array]:
        """Run one sample. A stateful model starts afresh, or resumes this thread's last run."""
        shapes = [values.shape for values in inputs]
        try:
            return self._run(inputs, shapes, resume=resume)
        except _FAULTS as error:
            cause = self._behind_delegate(shapes) if DELEGATE in str(error) else None
            raise failure(cause or error, self.graph, simulated=self._simulated) from error

    def _behind_delegate(self, shapes: list[tuple[int, ...]]) -> Exception | None:
        """Ask the built-in kernels what is wrong, since XNNPACK does not say which operator is."""
        try:
            self._allocated(shapes, delegate=False)
        except _FAULTS as error:
            return error
        return None

    def _run(
        self, inputs: Sequence[Array], shapes: list[tuple[int, ...]], *, resume: bool
    ) -> list[Array]:
        local = self._local
        # Only a new interpreter resets resource variables.
        if getattr(local, "shapes", None) != shapes or (self._has_variables and not resume):
            local.interpreter, local.shapes = self._allocated(shapes), shapes
            local.inputs = [entry["index"] for entry in local.interpreter.get_input_details()]
            local.outputs = [entry["index"] for entry in local.interpreter.get_output_details()]
        interpreter = local.interpreter
        for index, tensor, values in zip(local.inputs, self.graph.inputs, inputs, strict=True):
            grid = tensor.grid if tensor.is_quantized else None
            interpreter.set_tensor(index, round_onto(values, grid) if grid else values)
        if self._stateful and not resume:
            interpreter.reset_all_variables()
        if self._loops:
            local.shapes = None  # An interrupted interpreter is still busy, and is not used again.
            interruptibly(interpreter.invoke)
            local.shapes = shapes
        else:
            interpreter.invoke()
        outputs = {}
        for index, tensor in zip(local.outputs, self._fetched, strict=True):
            values = np.asarray(interpreter.get_tensor(index))
            grid = tensor.grid if tensor.is_quantized else None
            outputs[tensor] = grid.real(values) if grid else values
        return [t.values if t.is_constant else outputs[t] for t in self.graph.outputs]

    def repeater(self, inputs: Sequence[Array]) -> Callable[[], object]:
        """Run one sample, and return a call that runs it again with nothing copied or checked."""
        self.run(inputs)
        invoke: Callable[[], object] = self._local.interpreter.invoke
        return invoke

    def undelegated(self) -> list[Operator]:
        """The operators that XNNPACK leaves to the built-in kernels.

        LiteRT lists one node for each part that XNNPACK took, after the model's own. The part's
        operators are those between that node's inputs and its outputs.
        """
        known = getattr(self._local, "interpreter", None)
        nodes = (known or self._allocated([t.shape for t in self.graph.inputs]))._get_ops_details()
        own = [node for node in nodes if node["op_name"] != "DELEGATE"]
        producers = {int(t): node for node in own for t in node["outputs"]}
        taken = set()
        for part in (node for node in nodes if node["op_name"] == "DELEGATE"):
            pending, inputs = list(part["outputs"]), set(part["inputs"])
            while pending:
                tensor = pending.pop()
                if (
                    (node := producers.get(tensor))
                    and tensor not in inputs
                    and node["index"] not in taken
                ):
                    taken.add(node["index"])
                    pending += list(node["inputs"])
        left = (op for index, op in enumerate(self.graph.operators) if index not in taken)
        # What reads only constants runs once.
        return [op for op in left if not all(tensor.is_constant for tensor in op.operands)]

    def _allocated(self, shapes: list[tuple[int, ...]], *, delegate: bool = True) -> Any:
        interpreter = _interpreter(delegate and self._delegate, model_content=self._content)
        if shapes != [tensor.shape for tensor in self.graph.inputs]:
            for details, shape in zip(interpreter.get_input_details(), shapes, strict=True):
                interpreter.resize_tensor_input(details["index"], shape)
        interpreter.allocate_tensors()
        return interpreter


def load_file(path: Path, *, delegate: bool) -> None:
    """Raise a `UserError` if LiteRT rejects a file. The file is mapped, not copied."""
    try:
        _interpreter(delegate, model_path=str(path)).allocate_tensors()
    except _FAULTS as error:
        raise failure(error) from error


def _interpreter(delegate: bool, **model: object) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    with _starting:
        _greet()
    resolver = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(**model, num_threads=1, experimental_op_resolver_type=resolver)


@cache
def _greet() -> None:
    """LiteRT announces its first XNNPACK delegate on standard error; let that be a silent one."""
    from ai_edge_litert.interpreter import Interpreter

    b, x = Builder(), Tensor("", DType.float32, (1,))
    made = b.map("ABS", x)
    content = serialize(Model((Graph((x,), (made,), tuple(b.operators)),)))
    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as stderr:  # noqa: PTH123
        os.dup2(nowhere.fileno(), 2)
        try:
            Interpreter(model_content=content).allocate_tensors()
        finally:
            os.dup2(stderr.fileno(), 2)
