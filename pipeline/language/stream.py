"""Takes samples through a program a layer at a time, so that only that layer is in memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise

import numpy as np

from pipeline.analysis.weights import address
from pipeline.config.language import LANGUAGE
from pipeline.engine.session import Session
from pipeline.graph import Array, Graph, Operator, Tensor
from pipeline.language.interface import ids_of, is_lookup
from pipeline.language.program import HANDOVER, Program, Site, is_product
from pipeline.util.mapped import Store, release
from pipeline.util.workers import each

Weights = Mapping[int, Tensor]
"""Other weights for a model, by the `address` of its own."""
# The head is multiplied in slices of this many weights.
_HEAD_SLICE = 2**21


@dataclass
class State:
    """One sample, and its live tensors at the stream's cut."""

    tokens: Array
    positions: Array
    """The positions whose logits are wanted."""
    values: dict[Tensor, Array]


Step = Callable[[State], Mapping[Tensor, Array]]


def spread_positions(share: float) -> Callable[[int], Array]:
    """Choose this share of a sample's positions, evenly, from its last one back."""
    return lambda count: np.arange(count - 1, -1, -round(1 / share))[::-1]


@dataclass
class Stream:
    """Samples on their way through a program, with some of its weights exchanged."""

    program: Program
    states: list[State]
    weights: dict[int, Tensor]
    cut: int = 0

    @staticmethod
    def of(program: Program, texts: Sequence[Array], choose: Callable[[int], Array]) -> "Stream":
        """Start samples off. `choose` gives the wanted positions among a number of tokens."""
        states = [State(x, choose(len(x)), program.prefill.feed(x)) for x in texts]
        return Stream(program, states, {})

    def fork(self, weights: Weights) -> "Stream":
        """A copy that goes on from here with other weights."""
        return replace(self, states=[replace(x) for x in self.states], weights={**weights})

    def rows(self, index: int, tensor: Tensor) -> Array:
        """A live tensor of one sample as a matrix, without the rows of the padding."""
        state, width = self.states[index], tensor.shape[-1]
        rows = state.values[tensor].reshape(-1, width)
        by_token = len(rows) == self.program.prefill.length
        return rows[: len(state.tokens)] if by_token else rows

    def inputs(self, index: int, site: Site) -> Array:
        return self.rows(index, site.input).reshape(-1, site.depth)

    def hidden(self) -> list[Array]:
        """Run to the end, and give the head's input at each sample's wanted positions."""
        site = self.program.sites[-1]
        advance([self], site)
        rows = [self.inputs(index, site) for index in range(len(self.states))]
        if self.program.decode:
            return rows
        return [x[state.positions] for x, state in zip(rows, self.states, strict=True)]


def logits_of(program: Program, hidden: Array, weights: Weights | None = None) -> Array:
    """Apply the head. Its weights are the model's largest, so they are read where they lie."""
    head = program.head
    table = (weights or {}).get(address(head.weights), head.weights)
    logits = np.empty((len(hidden), table.shape[0]), np.float32)
    step = max(_HEAD_SLICE // table.shape[1], 1)
    for count, start in enumerate(range(0, table.shape[0], step), 1):
        rows = slice(start, start + step)
        np.matmul(hidden, table.rows(rows).T, out=logits[:, rows])
        if count % 16 == 0:
            release()
    if head.bias:
        logits += head.bias.values.reshape(-1)
    if not program.finish:
        return logits
    flowing, operators = [Tensor("", head.outputs[0].dtype, logits.shape)], []
    for op in program.finish:
        inputs = tuple(t if t.is_constant else flowing[-1] for t in op.operands)
        flowing.append(flowing[-1].like(""))
        operators.append(replace(op, inputs=inputs, outputs=(flowing[-1],)))
    graph = Graph((flowing[0],), (flowing[-1],), tuple(operators))
    return Session.simulating(program.model, graph).run([logits])[0].reshape(logits.shape)


def advance(streams: Sequence[Stream], site: Site) -> None:
    """Take streams, which stand at one cut, up to a site. Equal pieces share an interpreter."""
    program = streams[0].program
    stops = [x.cut for x in program.sites if x is site or program.is_narrow(x)]
    for stop in (cut for cut in stops if streams[0].cut < cut <= site.cut):
        _hop(program, streams, stop)


def _hop(program: Program, streams: Sequence[Stream], stop: int) -> None:
    operators, start, live = program.graph.operators, streams[0].cut, program.live
    # Pieces end at the same cuts however far a stream goes at once, and so give the same bits.
    cuts = {start, stop, *(site.cut for site in program.sites)}
    for at in range(start, stop):
        cuts |= {at, at + 1} if _is_direct(operators[at]) else set()
    pieces = list(pairwise(sorted(cut for cut in cuts if start <= cut <= stop)))
    weighted = [op.weights for op in operators[start:stop] if is_product(op) or is_lookup(op)]

    @cache
    def steps_with(*given: Tensor | None) -> list[Step]:
        changes = {own: other for own, other in zip(weighted, given, strict=True) if other}
        return [_step(program, *piece, changes) for piece in pieces]

    def run(job: tuple[State, list[Step]]) -> None:
        state, steps = job
        before = state.values
        for step in steps:
            state.values = {**state.values, **step(state)}
        state.values = {
            # A cache that all positions share takes no room for each.
            tensor: values if tensor in before or 0 in values.strides else store.keep(values)
            for tensor, values in state.values.items()
            if live.alive(tensor, stop)
        }
        release()

    store, jobs = Store(LANGUAGE.held_bytes // (1 + (len(streams) == 1))), []
    for stream in streams:
        steps = steps_with(*(stream.weights.get(address(tensor)) for tensor in weighted))
        jobs += [(state, steps) for state in stream.states]
        stream.cut = stop
    list(each(run, jobs))


def _is_direct(op: Operator) -> bool:
    """Whether NumPy does an operator's work. An interpreter would need a copy of a whole table."""
    return op.code == HANDOVER or is_lookup(op)


def _step(program: Program, start: int, stop: int, changes: Mapping[Tensor, Tensor]) -> Step:
    operators = [op.rewired(changes) for op in program.graph.operators[start:stop]]
    first, piece = operators[0], program.live.piece(operators, start)
    if first.code == HANDOVER:
        return partial(_handed_over, program, first)
    if is_lookup(first):
        return lambda state: {first.outputs[0]: _looked_up(first, state)}
    session = Session.simulating(program.model, piece)

    def once(state: State) -> Mapping[Tensor, Array]:
        inputs = [state.values[tensor] for tensor in piece.inputs]
        return dict(zip(piece.outputs, session.run(inputs), strict=True))

    def by_position(state: State) -> Mapping[Tensor, Array]:
        inputs = [state.values[tensor] for tensor in piece.inputs]
        made = [session.run([x[at, ...] for x in inputs]) for at in range(len(state.positions))]
        return dict(zip(piece.outputs, map(np.stack, zip(*made, strict=True)), strict=True))

    return by_position if program.is_decoded(start) else once


def _looked_up(op: Operator, state: State) -> Array:
    ids = ids_of(op)
    index = ids.values if ids.is_constant else state.values[ids]
    return op.weights.rows(index)


def _handed_over(program: Program, op: Operator, state: State) -> Mapping[Tensor, Array]:
    """Give the decode graph's tensors for each position.

    The prefilled cache holds the later tokens too, which the mask hides.
    """
    assert program.decode
    fed = [program.decode.feed(state.tokens[at : at + 1], at) for at in state.positions]
    made = {}
    for tensor in op.outputs:
        shape = len(fed), *tensor.shape
        if tensor in program.links:
            rows = state.values[program.links[tensor]].reshape(-1, tensor.size)
            made[tensor] = rows[state.positions].reshape(shape)
        elif tensor in program.caches:
            made[tensor] = np.broadcast_to(state.values[program.caches[tensor]], shape)
        else:
            made[tensor] = np.stack([values[tensor] for values in fed])
    return made
