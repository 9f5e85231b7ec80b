"""Graphs, and the model that holds them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from pipeline.graph.operator import Operator
from pipeline.graph.tensor import Tensor


class Format(Enum):
    """A model file's format; the value is its suffix."""

    circle = ".circle"
    tflite = ".tflite"

    @property
    def can_compress(self) -> bool:
        """Whether the schema can mark a tensor as compressed."""
        return self is Format.circle

    @property
    def rounds_hybrid_inputs(self) -> bool:
        """Whether a float operator that reads integer weights rounds its input on each run."""
        return self is Format.tflite

    @property
    def signs_hybrid_bytes(self) -> bool:
        """Whether uint8 weights without a zero point, under float activations, stand for int8."""
        return self is Format.tflite


@dataclass(frozen=True, eq=False)
class Graph:
    """A graph holds its inputs, its outputs and its operators, in an order that can run."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    name: str = ""

    @cached_property
    def tensors(self) -> list[Tensor]:
        used = (t for op in self.operators for t in (*op.operands, *op.outputs))
        return list(dict.fromkeys((*self.inputs, *used, *self.outputs)))

    @cached_property
    def activations(self) -> list[Tensor]:
        """The inputs, and what the operators make."""
        return [*self.inputs, *self.producer]

    @cached_property
    def producer(self) -> dict[Tensor, Operator]:
        return {tensor: op for op in self.operators for tensor in op.outputs}

    @cached_property
    def consumers(self) -> Mapping[Tensor, list[Operator]]:
        """The distinct operators that read each tensor."""
        readers: dict[Tensor, list[Operator]] = defaultdict(list)
        for op in self.operators:
            for tensor in dict.fromkeys(op.operands):
                readers[tensor].append(op)
        return readers

    def sole_consumer(self, tensor: Tensor) -> Operator | None:
        """The only reader of a tensor that is not an output of the graph."""
        readers = self.consumers[tensor]
        return readers[0] if len(readers) == 1 and tensor not in self.outputs else None

    def with_operators(self, operators: Iterable[Operator]) -> "Graph":
        return replace(self, operators=tuple(operators))

    def replacing(self, changes: Mapping[Operator, Iterable[Operator]]) -> "Graph":
        """This graph with some operators exchanged for any number of others."""
        operators = (new for op in self.operators for new in changes.get(op, (op,)))
        return self.with_operators(operators) if changes else self

    def rewired(self, changes: Mapping[Tensor, Tensor]) -> "Graph":
        return Graph(
            tuple(changes.get(t, t) for t in self.inputs),
            tuple(changes.get(t, t) for t in self.outputs),
            tuple(op.rewired(changes) for op in self.operators),
            self.name,
        )


@dataclass(frozen=True)
class Signature:
    """A named entry point: its graph, and the position of each named input and output."""

    key: str
    graph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Bundle:
    """The `.litertlm` file that a model came from, and the number of the model's section."""

    content: memoryview
    section: int


@dataclass(frozen=True, eq=False)
class Model:
    """A model is the content of a file. Users call its entry graphs, which may call others."""

    graphs: tuple[Graph, ...]
    format: Format = Format.tflite
    signatures: tuple[Signature, ...] = ()
    description: str = ""
    metadata: tuple[tuple[str, bytes], ...] = ()
    attachments: tuple[tuple[str, bytes], ...] = ()
    """The files of a zip archive appended to the model, such as label maps."""
    bundle: Bundle | None = None

    @cached_property
    def entries(self) -> list[int]:
        """The graphs that users call: the first, and those with a signature."""
        return sorted({0, *(signature.graph for signature in self.signatures)})

    @cached_property
    def main(self) -> Graph:
        """The entry graphs side by side as one graph. A sample feeds its inputs."""
        if len(self.entries) == 1:
            return self.graphs[0]
        graphs = [self.graphs[index] for index in self.entries]
        return Graph(
            tuple(t for graph in graphs for t in graph.inputs),
            tuple(t for graph in graphs for t in graph.outputs),
            tuple(op for graph in graphs for op in graph.operators),
        )

    @cached_property
    def operators(self) -> list[Operator]:
        return [op for graph in self.graphs for op in graph.operators]

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [tensor for graph in self.graphs for tensor in graph.tensors]

    @cached_property
    def activations(self) -> list[Tensor]:
        return [tensor for graph in self.graphs for tensor in graph.activations]

    def with_graphs(self, graphs: Iterable[Graph]) -> "Model":
        return replace(self, graphs=tuple(graphs))

    def rewired(self, changes: Mapping[Tensor, Tensor]) -> "Model":
        return self.with_graphs(graph.rewired(changes) for graph in self.graphs)

    def replacing(self, changes: Mapping[Operator, Iterable[Operator]]) -> "Model":
        """This model with some operators exchanged for any number of others."""
        return self.with_graphs(g.replacing(changes) for g in self.graphs) if changes else self

    def calling(self, graph: Graph) -> "Model":
        """Make a model that runs `graph`, with this one's other graphs for its IF and WHILE."""
        if not any(op.subgraphs for op in graph.operators):
            return Model((graph,), self.format)
        # The other entries keep their numbers, but a runtime is not to load their weights.
        idle = set(self.entries) - {index for op in self.operators for index in op.subgraphs}
        others = [Graph((), (), ()) if at in idle else x for at, x in enumerate(self.graphs)]
        return Model((graph, *others[1:]), self.format)
