"""The rewrites that every target runs before calibration. Each keeps the float function."""

from functools import wraps

from pipeline.engine.folding import fold_constants
from pipeline.graph import Model
from pipeline.rewrite.base import Rewrite
from pipeline.rewrite.composites import inline_composites
from pipeline.rewrite.fusion import (
    fold_channel_constants,
    fuse_activations,
    matmuls_to_fully_connected,
    merge_pads,
)
from pipeline.rewrite.normalize import drop_dead_operators
from pipeline.rewrite.transposes import cancel_transposes


def _until_settled(rewrite: Rewrite) -> Rewrite:
    """Matches that overlap wait for another pass."""

    @wraps(rewrite)
    def settled(model: Model) -> Model:
        while (changed := rewrite(model)) is not model:
            model = changed
        return model

    return settled


CLEANUP: tuple[Rewrite, ...] = (
    inline_composites,  # First, so that the others see the bodies.
    fold_constants,
    _until_settled(cancel_transposes),  # It brings convolutions next to what follows them.
    drop_dead_operators,
    matmuls_to_fully_connected,
    _until_settled(fold_channel_constants),
    fuse_activations,  # After the folding, which stops at an activation.
    merge_pads,
)
