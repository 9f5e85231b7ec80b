"""Tries a LiteRT file on XNNPACK, which the default interpreter uses and the score does not."""

from collections.abc import Sequence

import numpy as np

from pipeline.cache import Arrays
from pipeline.engine.score import Scorer
from pipeline.engine.session import Session
from pipeline.errors import UserError
from pipeline.formats.samples import Samples
from pipeline.graph import Format, Model
from stages.dump.written import Written

TRIAL_SAMPLES = 2
# The two sets of kernels round differently, which moves a figure by a few decibels.
WORSE_BY_DB = 10.0
# Above this level, a difference is not worth a failed run.
GOOD_DB = 30.0
_ADVICE = (
    "No model was written. Keep the operator at fault float32 with quantize.layer_params, "
    "or choose another quantize.output_model_dtype."
)


def check_delegate(written: Written) -> None:
    """Raise an error if XNNPACK rejects the result, or computes it much worse."""
    # What XNNPACK rejects are scales between integer tensors. Loading other models proves nothing.
    triable = written.data.scoring or any(t.is_quantized for t in written.result.activations)
    if written.result.format is Format.tflite and triable:
        written.run.memo(lambda: _trial(written), "xnnpack", written.digest, shared=True)


def _trial(written: Written) -> Arrays:
    """Only a pass reaches the cache."""
    result, samples, passed = written.result, written.data.scoring, {"passed": np.ones(1)}
    sessions = Session(result, delegate=False), Session(result)
    try:
        sessions[0].prepare()
    except UserError:
        return passed  # It has custom operators: the score, if there is one, came from XNNPACK.
    try:
        sessions[1].prepare()
        # A few samples can differ by chance, so all of them must confirm it.
        suspect = samples and _difference(written.model, sessions, samples.spread(TRIAL_SAMPLES))
        fault = samples and suspect and _difference(written.model, sessions, samples)
    except UserError as error:
        raise UserError(
            f"XNNPACK, LiteRT's default, rejects the result. {error}\n{_ADVICE}"
        ) from error
    if fault:
        raise UserError(f"{fault}\n{_ADVICE}")
    return passed


def _difference(model: Model, sessions: Sequence[Session], samples: Samples) -> str | None:
    scorer = Scorer(model, samples)
    builtin, delegated = (np.array(scorer.score(session).part_sqnr_db) for session in sessions)
    shortfall = np.minimum(builtin - WORSE_BY_DB, GOOD_DB) - delegated
    if shortfall.max() <= 0:
        return None
    worst = int(shortfall.argmax())
    return (
        f"The output {scorer.parts[worst].name!r} reaches {builtin[worst]:.1f} dB on LiteRT's "
        f"built-in kernels, but {delegated[worst]:.1f} dB on XNNPACK, its default."
    )
