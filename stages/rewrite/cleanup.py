"""The rewrites that every target runs before calibration. Each keeps the float function."""

from pipeline.engine.folding import fold_constants
from pipeline.graph import Model
from pipeline.rewrite.base import Rewrite, rewritten, until_settled
from pipeline.rewrite.composites import inline_composites
from pipeline.rewrite.fusion import (
    divisions_to_products,
    fold_channel_constants,
    fuse_activations,
    fuse_hard_swishes,
    matmuls_to_fully_connected,
    merge_pads,
)
from pipeline.rewrite.normalize import drop_dead_operators
from pipeline.rewrite.shapes import merge_reshapes
from pipeline.rewrite.transposes import change_layouts, merge_transposes, transposes_to_reshapes


def _fewer_transposes(model: Model) -> Model:
    return rewritten(model, until_settled(merge_transposes), drop_dead_operators, change_layouts)


CLEANUP: tuple[Rewrite, ...] = (
    inline_composites,  # First, so that the others see the bodies.
    fold_constants,
    until_settled(_fewer_transposes),  # It brings convolutions next to what follows them.
    transposes_to_reshapes,
    until_settled(merge_reshapes),
    matmuls_to_fully_connected,
    fuse_hard_swishes,  # Before the folding, which would take its constants.
    divisions_to_products,
    until_settled(fold_channel_constants),
    fuse_activations,  # After the folding, which stops at an activation.
    merge_pads,
)
