"""Chooses between int8 and int16 for the inputs and outputs that the user left to the target.

No layer can undo the rounding of an 8-bit input or output. Such an end stays while that rounding
leaves the layers at least half of the error that the goal allows them.
"""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.errors import some
from pipeline.graph import DType
from stages.solve.goal import ErrorRatio
from stages.solve.search import Search


def with_needed_ends(search: Search, *, inputs: bool, outputs: bool) -> Search:
    """The search with int16 at those ends, of the open sides, where its goal needs that."""
    scheme, graph = search.recipe.scheme, search.recipe.model.main
    given, count = [*scheme.input_types, *scheme.output_types], len(graph.inputs)
    ends = *graph.inputs, *graph.outputs
    free = [
        at
        for at, tensor in enumerate(ends)
        if (inputs if at < count else outputs) and tensor.is_float and given[at] is DType.int8
    ]
    if scheme.target.io_type is not DType.int8 or not free or 16 not in search.levels:
        return search
    # ONE's goal is relative to the widest model, so any ends can meet it.
    if not search.goal or isinstance(search.goal, ErrorRatio):
        return search
    if search.meets(search.uniform(search.narrow), deployed=False):
        return search

    def widened(places: Sequence[int]) -> Search:
        types = tuple(DType.int16 if at in places else dtype for at, dtype in enumerate(given))
        changed = replace(scheme, input_types=types[:count], output_types=types[count:])
        return search.revised(f"ends {types}", scheme=changed) if places else search

    finest = search.uniform(search.finest_offered)
    most = widened(free).spare(finest)

    def suffices(places: Sequence[int]) -> bool:
        tried = widened(places)
        return tried.spare(finest) >= most / 2 and tried.meets(finest, deployed=False)

    if suffices([]):
        return search
    wide = free
    for place in free:
        if (fewer := [at for at in wide if at != place]) and suffices(fewer):
            wide = fewer
    names = some(f"{'input' if at < count else 'output'} {ends[at].name!r}" for at in wide)
    search.run.note(f"For {search.goal}, int16 is the type of the {names}.")
    return widened(wide)
