"""Turns the frames of a model with fed-back state into a stream that the float model has run."""

from collections.abc import Mapping
from itertools import cycle, islice

from pipeline.engine.session import Session
from pipeline.formats.samples import Sample, Samples
from pipeline.graph import Model

# Drift needs time to show, so the frames repeat: up to this many steps, or multiply-accumulates.
_STEPS, _MACS = 1024, 10**10
_STATE_BYTES = 2**28


def streamed(model: Model, frames: Samples, state: Mapping[int, int]) -> Samples:
    """The frames in order, each with the state that those before it lead to."""
    size = sum(model.main.inputs[at].bytes for at in state.values())
    steps = min(_STEPS, _MACS // (sum(op.macs for op in model.operators) + 1))
    steps = min(max(len(frames), steps), max(_STATE_BYTES // max(size, 1), 2))
    order, session = list(islice(cycle(range(len(frames))), steps)), Session.simulating(model)
    states = [{at: frames[0][at] for at in state.values()}]

    def read(step: int) -> Sample:
        return [states[step].get(at, x) for at, x in enumerate(frames[order[step]])]

    for step in range(steps - 1):
        outputs = session.run(read(step))
        states.append({at: outputs[index] for index, at in state.items()})
    labels = None if frames.all_labels is None else [frames.label(at) for at in order]
    return Samples(read, range(steps), labels)  # type: ignore[arg-type]
