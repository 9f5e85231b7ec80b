"""Finds the tensors at which a zero would make an operator's result infinite."""

from pipeline.graph import Graph, Operator, Tensor, Trait


def divisor_index(op: Operator) -> int | None:
    """The input at which zero makes an operator's result infinite."""
    if op.code == "POW" and (exponent := op.operands[1].data) is not None:
        return 0 if exponent.max() < 0 else None
    return op.info.divisor


def divisor_chain(graph: Graph, op: Operator) -> list[tuple[Operator, int]]:
    """The uses that lead to an operator's divisor and pass a zero on to it, the last one first."""
    if (index := divisor_index(op)) is None:
        return []
    uses, maker = [(op, index)], graph.producer.get(op.operands[index])
    while maker and maker.has(Trait.KEEPS_ZERO):
        uses.append((maker, 0))
        maker = graph.producer.get(maker.operands[0])
    return uses


def positive_divisors(graph: Graph) -> set[Tensor]:
    """The tensors on the way to a divisor that a root or a logarithm shows to be positive."""
    chains = (divisor_chain(graph, op) for op in graph.operators)
    positive = (
        uses for uses in chains if any(op.code in ("RSQRT", "LOG", "SQRT") for op, _ in uses)
    )
    return {op.operands[index] for uses in positive for op, index in uses}
