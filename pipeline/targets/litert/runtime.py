"""Runs results on XNNPACK, LiteRT's default, and tries them on its built-in kernels."""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from pipeline.engine.latency import TIMED_SECONDS, least_seconds
from pipeline.engine.piecewise import in_pieces, is_large
from pipeline.engine.score import Scorer
from pipeline.engine.session import SHARED_BYTES, Session, load_file
from pipeline.engine.simulation import lower
from pipeline.errors import UserError
from pipeline.formats.samples import Sample, Samples
from pipeline.graph import Format, Model, Trait
from pipeline.targets.runtime import Latency, Runtime

TRIAL_SAMPLES = 2
# The two sets of kernels round differently, which moves a figure by a few decibels.
WORSE_BY_DB = 10.0
# Above this level, a difference is not worth a failed run.
GOOD_DB = 30.0
# Above this level, built-in kernels that are less exact than XNNPACK only earn a note.
BROKEN_DB = 10.0
_ADVICE = (
    "No model was written. Keep the operator at fault float32 with quantize.layer_params, "
    "or choose another quantize.output_model_dtype."
)


class Interpreters(Runtime):
    """This runtime scores and times on XNNPACK, and checks that the built-in kernels agree."""

    name = "LiteRT with XNNPACK"
    is_simulated = False

    def load(self, model: Model) -> Session:
        return Session(model)

    def check(
        self, path: Path, result: Model, reference: Model, samples: Samples | None
    ) -> str | None:
        try:
            load_file(path, delegate=False)
        except UserError:
            if _has_custom_operators(result):
                return None  # The user's application may register kernels that are missing here.
            raise
        try:
            # XNNPACK copies the weights, which proves nothing if no kernel reads integers.
            computing = (op for op in result.operators if not op.has(Trait.CONVERTS))
            if any(tensor.is_quantized for op in computing for tensor in op.operands):
                _load_on_xnnpack(path, result)
            # A few samples can differ by chance, so all of them must confirm it.
            suspect = samples and _difference(reference, result, samples.spread(TRIAL_SAMPLES))
            gap = _difference(reference, result, samples) if samples and suspect else None
        except UserError as error:
            fault = f"XNNPACK, LiteRT's default, rejects the result. {error}"
            raise UserError(f"{fault}\n{_ADVICE}") from error
        if gap and not BROKEN_DB < gap.builtin < gap.delegated:
            raise UserError(f"{gap}\n{_ADVICE}")
        return str(gap) if gap else None

    def latency(self, result: Model, source: Model, sample: Sample) -> Latency | None:
        session = Session(result)
        source = source if source.format is Format.tflite else lower(source)
        if is_large(source) and (pieces := in_pieces(source)):
            calls = chain([session.repeater(sample)], pieces.repeaters(sample))
            own, *parts = (least_seconds([call], TIMED_SECONDS)[0] for call in calls)
            seconds = [own, sum(parts)]
        else:
            both = [x.repeater(sample) for x in (session, Session(source))]
            seconds = least_seconds(both, TIMED_SECONDS)
        ms, float_ms = (1e3 * x for x in seconds)
        return Latency(ms, float_ms, float_ms / ms, list(map(repr, session.undelegated())))


def _load_on_xnnpack(path: Path, result: Model) -> None:
    """Each signature packs its own copy of the weights, so those of a large file take turns."""
    if len(result.entries) == 1 or path.stat().st_size <= SHARED_BYTES:
        load_file(path, delegate=True)
        return
    for index in result.entries:
        Session(result.calling(result.graphs[index])).undelegated()


def _has_custom_operators(model: Model) -> bool:
    return any(op.custom_code for op in model.operators)


@dataclass(frozen=True)
class _Gap:
    output: str
    builtin: float
    delegated: float

    def __str__(self) -> str:
        return (
            f"The output {self.output!r} reaches {self.builtin:.1f} dB on LiteRT's built-in "
            f"kernels, but {self.delegated:.1f} dB on XNNPACK, its default."
        )


def _difference(reference: Model, result: Model, samples: Samples) -> _Gap | None:
    """The output on which the two sets of kernels differ most, if that is by too much."""
    scorer = Scorer(reference, samples)
    sessions = Session(result, delegate=False), Session(result)
    builtin, delegated = (np.array(scorer.score(session).part_sqnr_db) for session in sessions)
    shortfall = np.minimum(np.maximum(builtin, delegated) - WORSE_BY_DB, GOOD_DB)
    shortfall -= np.minimum(builtin, delegated)
    at = int(shortfall.argmax())
    return _Gap(scorer.parts[at].name, builtin[at], delegated[at]) if shortfall[at] > 0 else None
