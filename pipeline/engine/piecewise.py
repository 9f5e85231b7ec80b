"""Runs a large float model in pieces, of which each thread has one in memory at a time."""

from collections.abc import Callable, Iterator, Sequence

from pipeline.analysis.control_flow import is_stateful
from pipeline.analysis.liveness import Liveness, divisible
from pipeline.engine.session import Session
from pipeline.graph import Array, Graph, Model, Operator, Tensor
from pipeline.rewrite.composites import inline_composites
from pipeline.util.mapped import HELD_BYTES, Store

# A model runs whole if its operators read at most this many bytes of constants.
WHOLE_BYTES = 2**29


def _weight_bytes(op: Operator) -> int:
    return sum(tensor.bytes for tensor in op.operands if tensor.is_constant)


def is_large(model: Model) -> bool:
    return sum(map(_weight_bytes, model.main.operators)) > WHOLE_BYTES


def in_pieces(model: Model) -> "PiecewiseSession | None":
    """A session that keeps a model out of memory, if the model can be divided."""
    if is_stateful(model):
        return None
    graph = inline_composites(model).main
    whole = any(op.subgraphs for op in graph.operators) or not divisible(graph)
    return None if whole else PiecewiseSession(graph)


class PiecewiseSession(Session):
    """Trades time for memory: each run packs all the weights again."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._live = graph, Liveness(graph)
        self._pieces: list[tuple[int, Session]] = []
        start = size = 0
        for stop, op in enumerate(graph.operators, 1):
            size += _weight_bytes(op)
            if size > HELD_BYTES or stop == len(graph.operators):
                piece = self._live.piece(graph.operators[start:stop], start)
                if piece.outputs:
                    session = Session(Model((piece,)), simulated=True, on_disk=True)
                    self._pieces.append((stop, session))
                start, size = stop, 0

    def run(self, inputs: Sequence[Array], *, resume: bool = False) -> list[Array]:
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for _ in self._steps(values):
            pass
        return [t.values if t.is_constant else values[t] for t in self.graph.outputs]

    def repeaters(self, inputs: Sequence[Array]) -> Iterator[Callable[[], object]]:
        """Yield the `repeater` of each piece, which lasts until the next is asked for."""
        for session, given in self._steps(dict(zip(self.graph.inputs, inputs, strict=True))):
            yield session.repeater(given)

    def _steps(self, values: dict[Tensor, Array]) -> Iterator[tuple[Session, list[Array]]]:
        store, outputs = Store(), set(self.graph.outputs)  # They may be every layer's.
        for stop, session in self._pieces:
            given = [values[tensor] for tensor in session.graph.inputs]
            for tensor, made in zip(session.graph.outputs, session.run(given), strict=True):
                values[tensor] = store.keep(made) if tensor in outputs else made
            yield session, given
            session.unload()
            for tensor in [t for t in values if not self._live.alive(t, stop)]:
                del values[tensor]
