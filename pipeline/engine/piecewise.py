"""Runs a large float model in pieces, of which each thread has one in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from pipeline.analysis.control_flow import is_stateful
from pipeline.analysis.liveness import Liveness, divisible
from pipeline.engine.session import Made, Session
from pipeline.graph import Array, Graph, Model, Operator, Tensor
from pipeline.rewrite.composites import inline_composites
from pipeline.util.mapped import HELD_BYTES, Store
from pipeline.util.workers import each, thread_count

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
    """Trades time for memory: each call packs all the weights again."""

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
        return self._run_together([inputs])[0]

    def run_all(
        self, samples: Sequence[Sequence[Array]], then: Callable[[int, list[Array]], Made]
    ) -> Iterator[Made]:
        """Take many samples through each piece while its weights are packed."""
        room = HELD_BYTES // (4 * max(self._live.elements) + 1)
        size = max(min(room, -(-len(samples) // thread_count())), 1)

        def run_batch(start: int) -> list[Made]:
            indices = range(start, min(start + size, len(samples)))
            return list(map(then, indices, self._run_together([samples[i] for i in indices])))

        return chain.from_iterable(each(run_batch, range(0, len(samples), size)))

    def repeaters(self, inputs: Sequence[Array]) -> Iterator[Callable[[], object]]:
        """Yield the `repeater` of each piece, which lasts until the next is asked for."""
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for session in self._steps([values]):
            yield session.repeater([values[tensor] for tensor in session.graph.inputs])

    def _run_together(self, samples: Sequence[Sequence[Array]]) -> list[list[Array]]:
        batch = [dict(zip(self.graph.inputs, inputs, strict=True)) for inputs in samples]
        for _ in self._steps(batch):
            pass
        outputs = self.graph.outputs
        return [[t.values if t.is_constant else own[t] for t in outputs] for own in batch]

    def _steps(self, batch: list[dict[Tensor, Array]]) -> Iterator[Session]:
        store, outputs = Store(), set(self.graph.outputs)  # They may be every layer's.
        for stop, session in self._pieces:
            for values in batch:
                made = session.run([values[tensor] for tensor in session.graph.inputs])
                for tensor, x in zip(session.graph.outputs, made, strict=True):
                    values[tensor] = store.keep(x) if tensor in outputs else x
            yield session
            session.unload()
            for values in batch:
                for tensor in [t for t in values if not self._live.alive(t, stop)]:
                    del values[tensor]
