"""What a rewrite is, and how one is run."""

from collections.abc import Callable, Mapping, Sequence
from functools import wraps

from pipeline.errors import UserError
from pipeline.graph import Graph, Model, Operator, Tensor
from pipeline.graph.match import Matcher, matches, require
from pipeline.graph.validation import MalformedGraph, checked

Rewrite = Callable[[Model], Model]
"""A rewrite maps a model to an equivalent one, or to itself if it finds nothing to change."""
Changes = Mapping[Operator, Sequence[Operator]]
"""A pattern's changes map each operator to those that take its place."""


def rewritten(model: Model, *rewrites: Rewrite) -> Model:
    """Run the rewrites in turn, and check the graphs that each one changed."""
    for rewrite in rewrites:
        before, model = model, rewrite(model)
        sound = set(before.operators)
        try:
            for graph in model.graphs:
                if graph not in before.graphs and checked(graph, sound) is not graph:
                    raise MalformedGraph("the operators are out of order")
        except MalformedGraph as error:
            name = getattr(rewrite, "__name__", repr(rewrite))
            raise UserError(f"The rewrite {name} left a broken graph: {error}.") from error
    return model


def each_graph(change: Callable[[Graph], Graph]) -> Rewrite:
    """The rewrite that changes each graph of a model on its own."""

    @wraps(change)
    def rewrite(model: Model) -> Model:
        graphs = tuple(map(change, model.graphs))
        return model if graphs == model.graphs else model.with_graphs(graphs)

    return rewrite


def each_match(pattern: Callable[[Matcher, Operator], Changes]) -> Rewrite:
    """The rewrite that makes a pattern's changes. Of two matches that overlap, the first wins."""

    @wraps(pattern)
    def change(graph: Graph) -> Graph:
        changes: dict[Operator, Sequence[Operator]] = {}
        for match in matches(graph, pattern):
            if changes.keys().isdisjoint(match):
                gone = [op for op, new in match.items() if not new]
                for op, new in match.items():
                    merges = gone or [made.code for made in new] != [op.code]
                    changes[op] = [made.standing_for(op, *gone) for made in new] if merges else new
        return graph.replacing(changes)

    return each_graph(change)


def until_settled(rewrite: Rewrite) -> Rewrite:
    """Repeat a rewrite until it changes nothing, as matches that overlap wait for another pass."""

    @wraps(rewrite)
    def settled(model: Model) -> Model:
        while (changed := rewrite(model)) is not model:
            model = changed
        return model

    return settled


def bypassed(match: Matcher, op: Operator, x: Tensor) -> Changes:
    """Remove an operator whose output equals `x`. An output of the graph has to stay."""
    made = op.outputs[0]
    require(made not in match.graph.outputs)
    return {
        op: [],
        **{reader: [reader.rewired({made: x})] for reader in match.graph.consumers[made]},
    }


def released(match: Matcher, op: Operator) -> Changes:
    """Remove an operator that loses its only reader. If it stays, no other match may change it."""
    return {op: [] if match.graph.sole_consumer(op.outputs[0]) else [op]}
