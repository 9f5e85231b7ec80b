"""A model, ready to run on any thread."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from pipeline.analysis.control_flow import has_variables, is_stateful
from pipeline.engine.blocks import has_blocks, without_slow_blocks
from pipeline.engine.failures import DELEGATE, failure
from pipeline.engine.simulation import lower
from pipeline.errors import UserError, some
from pipeline.formats.flatbuffer.writer import chunks, serialize
from pipeline.graph import Array, DType, Graph, Grid, Model, Operator, Tensor
from pipeline.graph.arithmetic import round_onto
from pipeline.graph.builder import Builder
from pipeline.util.mapped import HELD_BYTES, path_of, scratch_file
from pipeline.util.workers import each, interruptibly, thread_count

# The threads share one interpreter if the weights take more than this.
SHARED_BYTES = 2**28
# A run simulates dozens of models, for which the disk is too slow. Larger ones go there.
SIMULATED_BYTES = 2**29

Made = TypeVar("Made")
_starting = threading.Lock()
_FAULTS = RuntimeError, ValueError, MemoryError


class Session:
    """Runs a model on real values, whatever the types of its inputs and outputs."""

    _threads = 1

    def __init__(
        self, model: Model, *, delegate: bool = True, simulated: bool = False, on_disk: bool = False
    ) -> None:
        """Run a LiteRT model as it is, on XNNPACK or on the built-in kernels."""
        graph = self.graph = model.main
        self._delegate, self._simulated = delegate, simulated
        self._loops = any(op.code == "WHILE" for op in model.operators)
        self._fetched = [t for t in dict.fromkeys(graph.outputs) if not t.is_constant]
        self._stateful, self._has_variables = is_stateful(model), has_variables(model)
        called = model.calling(replace(graph, outputs=tuple(self._fetched)))
        called = without_slow_blocks(called, delegate=delegate)
        self._blocks = {op.outputs[0] for op in called.main.operators if has_blocks(op)}
        size = sum(tensor.bytes for tensor in called.tensors if tensor.is_constant)
        held = SIMULATED_BYTES if simulated else HELD_BYTES
        self._file = self._source(called, on_disk=on_disk or size > held)
        # Each interpreter packs its own copy of the weights. Threads take turns on a large one.
        shared = size > SHARED_BYTES and not (self._stateful or self._loops)
        self._threads = thread_count() if shared else 1
        self._turn: Any = threading.Lock() if shared else nullcontext()
        self._local: Any = SimpleNamespace() if shared else threading.local()

    def _source(self, model: Model, *, on_disk: bool) -> dict[str, object]:
        """What interpreters load: the model's bytes, or a scratch file that they all map."""
        if not on_disk:
            return {"model_content": serialize(model)}
        file = scratch_file()
        weakref.finalize(self, file.close)
        file.writelines(chunks(model))
        file.flush()
        return {"model_path": path_of(file)}

    @staticmethod
    def simulating(
        model: Model, graph: Graph | None = None, rounding: Mapping[Tensor, Grid] | None = None
    ) -> "Session":
        """Run any model, or one graph over its tensors, in float with rounding."""
        from pipeline.engine.piecewise import in_pieces, is_large

        lowered = lower(model.calling(graph or model.main), rounding)
        return (is_large(lowered) and in_pieces(lowered)) or Session(lowered, simulated=True)

    def run(self, inputs: Sequence[Array], *, resume: bool = False) -> list[Array]:
        """Run one sample. A stateful model starts afresh, or resumes this thread's last run."""
        shapes = [values.shape for values in inputs]
        try:
            with self._turn:
                return self._run(inputs, shapes, resume=resume)
        except _FAULTS as error:
            cause = self._behind_delegate(shapes) if DELEGATE in str(error) else None
            raise failure(cause or error, self.graph, simulated=self._simulated) from error

    def run_all(
        self, samples: Sequence[Sequence[Array]], then: Callable[[int, list[Array]], Made]
    ) -> Iterator[Made]:
        """Run samples side by side, and yield what `then` makes of each index and its outputs."""
        return each(lambda index: then(index, self.run(samples[index])), range(len(samples)))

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

    def use_one_thread(self) -> None:
        """Keep each run on the thread that calls it, even a large model's, so it can be timed."""
        if self._threads > 1:
            self._threads, self._local = 1, SimpleNamespace()

    def repeater(self, inputs: Sequence[Array]) -> Callable[[], object]:
        """Run one sample, and return a call that runs it again with nothing copied or checked."""
        self.use_one_thread()
        self.run(inputs)
        invoke: Callable[[], object] = self._local.interpreter.invoke
        return invoke

    def unload(self) -> None:
        """Free this thread's interpreter. The next run makes another."""
        with self._turn:
            vars(self._local).clear()

    def undelegated(self) -> list[Operator]:
        """The operators that XNNPACK leaves to the built-in kernels."""
        known = getattr(self._local, "interpreter", None)
        return self._left_by(known or self._allocated([t.shape for t in self.graph.inputs]))

    def _left_by(self, interpreter: Any) -> list[Operator]:
        """Find the operators that lie in no delegated part.

        LiteRT lists one node for each part that XNNPACK took, after the model's own. The part's
        operators are those between that node's inputs and its outputs.
        """
        nodes = interpreter._get_ops_details()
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
        interpreter = _interpreter(delegate and self._delegate, self._threads, **self._file)
        if shapes != [tensor.shape for tensor in self.graph.inputs]:
            for details, shape in zip(interpreter.get_input_details(), shapes, strict=True):
                interpreter.resize_tensor_input(details["index"], shape)
        interpreter.allocate_tensors()
        left = self._left_by(interpreter) if delegate and self._blocks else ()
        if slow := [op for op in left if not self._blocks.isdisjoint(op.outputs)]:
            raise UserError(
                f"XNNPACK does not take {some(slow, 3)}, whose weights are in blocks. LiteRT's "
                "built-in kernel is hundreds of times slower. Give such layers another mode."
            )
        return interpreter


def load_file(path: Path, *, delegate: bool) -> None:
    """Raise a `UserError` if LiteRT rejects a file. The file is mapped, not copied."""
    try:
        _interpreter(delegate, model_path=str(path)).allocate_tensors()
    except _FAULTS as error:
        raise failure(error) from error


def _interpreter(delegate: bool, threads: int = 1, **model: object) -> Any:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    with _starting:
        _greet()
    resolver = OpResolverType.AUTO if delegate else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(**model, num_threads=threads, experimental_op_resolver_type=resolver)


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
