"""A model that runs in a child process, on a runtime other than LiteRT."""

from collections.abc import Callable, Sequence

from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.graph import Array, Graph
from pipeline.graph.arithmetic import round_onto
from pipeline.util.child import ChildFailure, Remote


class RemoteSession(Session):
    """Runs a model on real values, on a runtime that may crash the process that it is in.

    `interpreter(content)` is called in the child. It gives an object whose `run(inputs, resume)`
    takes and returns lists of arrays in the types that the file has.
    """

    def __init__(
        self, runtime: str, interpreter: Callable[[bytes], object], content: bytes, graph: Graph
    ) -> None:
        self.runtime, self.graph = runtime, graph
        self._remote = Remote(interpreter, content)

    def run(self, inputs: Sequence[Array], *, resume: bool = False) -> list[Array]:
        given = [
            round_onto(values, tensor.grid) if tensor.grid and tensor.is_quantized else values
            for tensor, values in zip(self.graph.inputs, inputs, strict=True)
        ]
        try:
            outputs = self._remote.call("run", given, resume)
        except ChildFailure as failure:
            raise refusal(f"{self.runtime} cannot run the model", failure) from failure
        return [
            tensor.grid.real(values) if tensor.grid and tensor.is_quantized else values
            for tensor, values in zip(self.graph.outputs, outputs, strict=True)
        ]


def refusal(verdict: str, failure: ChildFailure) -> UserError:
    """Word a failure with the first lines that the child printed, which often hold the reason."""
    said = [line.strip() for line in failure.output.splitlines() if line.strip()]
    return UserError("\n  ".join([f"{verdict}: {str(failure).rstrip('.')}.", *said[:3]]))
