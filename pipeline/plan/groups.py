"""The activations that share one grid, and so round only once."""

from dataclasses import dataclass

from pipeline.graph import Graph, Grid, Mode, Tensor
from pipeline.plan.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Group:
    """A group is a set of activations that ties keep on one grid."""

    tensors: list[Tensor]
    """The tensors are in running order."""
    grid: Grid
    fixed: bool
    """Whether a kernel dictates the grid."""

    def entries(self, graph: Graph) -> list[Tensor]:
        """The tensors through which values enter the group."""
        members = set(self.tensors)
        return [
            tensor
            for tensor in self.tensors
            if tensor not in graph.producer or members.isdisjoint(graph.producer[tensor].operands)
        ]


def groups_of(recipe: Recipe, mode: Mode) -> list[Group]:
    """Find the groups of the entry graphs with every layer in `mode`, whatever its pin."""
    plan = recipe.uniform_plan(mode)
    graph = recipe.model.main
    forms = {t: plan.made[t] for t in graph.activations if plan.made[t].grid}
    # What float operators and float inputs give is rounded for its readers, if it is for all.
    exact = {tensor for op in recipe.exact for tensor in op.operands}
    for op in graph.operators:
        for value in plan.data(op).values() if op in plan.kernels else ():
            if not value.tensor.is_constant and value.tensor not in exact:
                forms.setdefault(value.tensor, value)
    # So is what a wide operator gives, on the readers' coarser grid.
    for tensor, made in forms.items():
        read = [
            v for op in graph.consumers[tensor] for v in plan.uses[op] if v and v.tensor is tensor
        ]
        if (
            read
            and tensor not in graph.outputs
            and all(v.dtype.bits < made.dtype.bits for v in read)
        ):
            forms[tensor] = read[0]
    members = {tensor: [tensor] for tensor in forms}
    for op in graph.operators:
        if op in plan.kernels and plan.kernels[op].tie and op.outputs[0] in forms:
            grid = forms[op.outputs[0]].grid
            tied = [t for t in (*op.operands, *op.outputs) if t in forms and forms[t].grid == grid]
            *others, first = sorted({id(members[t]): members[t] for t in tied}.values(), key=len)
            for other in others:
                first += other
                members |= dict.fromkeys(other, first)
    ordered: dict[int, list[Tensor]] = {}
    for tensor in graph.activations:
        if tensor in members:
            ordered.setdefault(id(members[tensor]), []).append(tensor)
    return [
        Group(tensors, grid, any(forms[t].grid_kernel for t in tensors))
        for tensors in ordered.values()
        if (grid := forms[tensors[0]].grid)
    ]
