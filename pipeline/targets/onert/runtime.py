"""Scores and times results on onert, where the extra `onert` is installed."""

from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec

from pipeline.engine.latency import TIMED_SECONDS
from pipeline.engine.onert_interpreter import OnertInterpreter, seconds_of
from pipeline.engine.remote import RemoteSession
from pipeline.engine.session import Session
from pipeline.formats.flatbuffer.writer import serialize
from pipeline.formats.samples import Sample
from pipeline.graph import Format, Model
from pipeline.graph.arithmetic import round_onto
from pipeline.rewrite.base import rewritten
from pipeline.rewrite.normalize import normalize
from pipeline.targets.onert.rewrites import LAST_TOUCHES
from pipeline.targets.onert.support import obstacle, refusal
from pipeline.targets.runtime import Latency, Runtime
from pipeline.util.child import ChildFailure, in_child


class OnertRuntime(Runtime):
    """This runtime is onert's CPU back end, or a simulation if onert is not installed."""

    @cached_property
    def is_simulated(self) -> bool:  # type: ignore[override]
        return find_spec("onert") is None

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return Runtime.name if self.is_simulated else "onert"

    def load(self, model: Model) -> Session:
        if self.is_simulated:
            return super().load(model)
        return RemoteSession("onert", OnertInterpreter, _content(model), model.main)

    def latency(self, result: Model, source: Model, sample: Sample) -> Latency | None:
        plain = normalize(source)
        if self.is_simulated or refusal(result) or any(map(obstacle, plain.operators)):
            return None
        runs = [(_content(model), _stored(model, sample)) for model in (result, plain)]
        try:
            ours, theirs = (1e3 * x for x in in_child(seconds_of, runs, TIMED_SECONDS)[0])
        except ChildFailure:  # The source may not run there.
            return None
        return Latency(ours, theirs, theirs / ours, [])


def _content(model: Model) -> bytes:
    """A file with the model's entry graphs as one, since onert runs only the first graph."""
    return serialize(
        rewritten(replace(model.calling(model.main), format=Format.circle), *LAST_TOUCHES)
    )


def _stored(model: Model, sample: Sample) -> Sample:
    pairs = zip(model.main.inputs, sample, strict=True)
    return [round_onto(x, t.grid) if t.grid and t.is_quantized else x for t, x in pairs]
