"""Runs results on LiteRT's built-in kernels, and tries them on XNNPACK, its default."""

from pathlib import Path

import numpy as np

from pipeline.engine.score import Scorer
from pipeline.engine.session import Session, load_file
from pipeline.errors import UserError
from pipeline.formats.samples import Samples
from pipeline.graph import Model, Trait
from pipeline.targets.runtime import Runtime

TRIAL_SAMPLES = 2
# The two sets of kernels round differently, which moves a figure by a few decibels.
WORSE_BY_DB = 10.0
# Above this level, a difference is not worth a failed run.
GOOD_DB = 30.0
_ADVICE = (
    "No model was written. Keep the operator at fault float32 with quantize.layer_params, "
    "or choose another quantize.output_model_dtype."
)


class Interpreters(Runtime):
    """This runtime scores on the built-in kernels, and checks that XNNPACK agrees."""

    name = "LiteRT's kernels"
    is_simulated = False

    def load(self, model: Model) -> Session:
        return Session(model, delegate=_has_custom_operators(model))

    def check(self, path: Path, result: Model, reference: Model, samples: Samples | None) -> None:
        try:
            load_file(path, delegate=False)
        except UserError:
            if _has_custom_operators(result):
                return  # The user's application may register kernels that are missing here.
            raise
        try:
            # XNNPACK copies the weights, which proves nothing if no kernel reads integers.
            computing = (op for op in result.operators if not op.has(Trait.CONVERTS))
            if any(tensor.is_quantized for op in computing for tensor in op.operands):
                load_file(path, delegate=True)
            # A few samples can differ by chance, so all of them must confirm it.
            suspect = samples and _difference(reference, result, samples.spread(TRIAL_SAMPLES))
            fault = samples and suspect and _difference(reference, result, samples)
        except UserError as error:
            fault = f"XNNPACK, LiteRT's default, rejects the result. {error}"
        if fault:
            raise UserError(f"{fault}\n{_ADVICE}")


def _has_custom_operators(model: Model) -> bool:
    return any(op.custom_code for op in model.operators)


def _difference(reference: Model, result: Model, samples: Samples) -> str | None:
    scorer = Scorer(reference, samples)
    sessions = Session(result, delegate=False), Session(result)
    builtin, delegated = (np.array(scorer.score(session).part_sqnr_db) for session in sessions)
    shortfall = np.minimum(builtin - WORSE_BY_DB, GOOD_DB) - delegated
    if shortfall.max() <= 0:
        return None
    worst = int(shortfall.argmax())
    return (
        f"The output {scorer.parts[worst].name!r} reaches {builtin[worst]:.1f} dB on LiteRT's "
        f"built-in kernels, but {delegated[worst]:.1f} dB on XNNPACK, its default."
    )
