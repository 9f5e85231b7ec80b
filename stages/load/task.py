"""Finds what a model's outputs carry and which of them are fed back, or takes the user's word."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.analysis.fed_back import inferred_state, possible_state
from pipeline.analysis.output_kinds import task_of
from pipeline.engine.reference import Reference
from pipeline.engine.session import Session
from pipeline.errors import UserError, some
from pipeline.formats.samples import Samples
from pipeline.formats.task import Kind, Task
from pipeline.graph import Model, Tensor

# Kinds are inferred from at most this many samples, whose outputs take at most this many bytes.
_SAMPLES, _BYTES = 32, 2**26


def _position(key: str, name: object, tensors: Sequence[Tensor]) -> int:
    names = [tensor.name for tensor in tensors]
    if str(name) in names:
        return names.index(str(name))
    if str(name).isdecimal() and int(str(name)) < len(names):
        return int(str(name))
    raise UserError(f"model.{key} names {name!r}. Give a position, or one of {some(names)}.")


def _entries(key: str, given: Any, example: str) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        raise UserError(f"model.{key} is {given!r}. Give a mapping, such as {example}.")
    return given


def state_of(model: Model, samples: Samples, given: Any) -> dict[int, int]:
    """For each output that is fed back, its input. `given` is `model.state`."""
    graph = model.main
    if given is None:
        if len(model.entries) > 1 or not possible_state(graph):
            return {}
        first = list(samples[:8])
        return inferred_state(graph, first, list(map(Session.simulating(model).run, first)))
    state = {
        _position("state", output, graph.outputs): _position("state", into, graph.inputs)
        for output, into in _entries("state", given, "{new_state: state}").items()
    }
    for made, into in ((graph.outputs[i], graph.inputs[at]) for i, at in state.items()):
        if (made.dtype, made.shape) != (into.dtype, into.shape):
            raise UserError(f"model.state feeds {made} to {into}, but they differ.")
    return state


def task_for(model: Model, samples: Samples, state: Mapping[int, int], given: Any) -> Task:
    """`given` is `model.outputs`."""
    outputs = model.main.outputs
    declared = {
        _position("outputs", name, outputs): Kind.parse(kind, f"model.outputs.{name}")
        for name, kind in _entries("outputs", given or {}, "{logits: scores}").items()
    }
    count = min(max(_BYTES // max(sum(tensor.bytes for tensor in outputs), 1), 2), _SAMPLES)
    runs = Reference(model, samples.spread(count)).all_outputs()
    # The columns of a state are features, whatever their number.
    declared = dict.fromkeys(state, Kind.values) | declared
    return replace(task_of(model.main, runs, declared), state=state)
