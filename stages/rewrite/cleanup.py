"""The rewrites that every target runs before calibration. Each keeps the float function."""

from pipeline.engine.folding import fold_constants
from pipeline.rewrite.base import Rewrite, until_settled
from pipeline.rewrite.composites import inline_composites
from pipeline.rewrite.fusion import (
    divisions_to_products,
    fold_channel_constants,
    fuse_activations,
    fuse_hard_swishes,
    matmuls_to_fully_connected,
    merge_pads,
)
from pipeline.rewrite.shapes import merge_reshapes
from pipeline.rewrite.transposes import fewer_transposes, transposes_to_reshapes

CLEANUP: tuple[Rewrite, ...] = (
    inline_composites,  # First, so that the others see the bodies.
    fold_constants,
    fewer_transposes,  # It brings convolutions next to what follows them.
    transposes_to_reshapes,
    until_settled(merge_reshapes),
    matmuls_to_fully_connected,
    fuse_hard_swishes,  # Before the folding, which would take its constants.
    divisions_to_products,
    until_settled(fold_channel_constants),
    fuse_activations,  # After the folding, which stops at an activation.
    merge_pads,
)
