"""The operators that decide a model's control flow or carry its state. They are never quantized."""

from pipeline.graph import Graph, Model, Operator, Tensor


def called(model: Model, op: Operator, role: str) -> Graph:
    """The graph that an operator runs as its `then`, `else`, `cond`, `body` or `init`."""
    return model.graphs[int(op.option(f"{role}SubgraphIndex"))]


def initializers(model: Model) -> set[Graph]:
    """The graphs that run once, to give variables their first values."""
    return {called(model, op, "init") for op in model.operators if op.code == "CALL_ONCE"}


def conditions(model: Model) -> set[Operator]:
    """Find initializers, loop conditions and loop counters. A saturated counter never ends."""
    operators = {op for graph in initializers(model) for op in graph.operators}
    for loop in model.operators:
        if loop.code == "WHILE":
            cond, body = called(model, loop, "cond"), called(model, loop, "body")
            operators.update(cond.operators)
            for tested, made in zip(cond.inputs, body.outputs, strict=True):
                if cond.consumers[tested]:
                    before = feeding(body, made)
                    operators.update(() if any(op.macs for op in before) else before)
    return operators


def feeding(graph: Graph, tensor: Tensor) -> set[Operator]:
    """The operators that a tensor depends on."""
    operators, pending = set(), [tensor]
    while pending:
        op = graph.producer.get(pending.pop())
        if op and op not in operators:
            operators.add(op)
            pending += op.operands
    return operators


def has_variables(model: Model) -> bool:
    """Whether the model keeps resource variables, which outlive a run."""
    return any(op.code == "VAR_HANDLE" for op in model.operators)


def is_stateful(model: Model) -> bool:
    return has_variables(model) or any(tensor.is_variable for tensor in model.tensors)
