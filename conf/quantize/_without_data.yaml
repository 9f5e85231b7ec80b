# @package _global_
# Shared by the algorithms that work on the model alone.
defaults:
  - override /refine: none
  - override /solver: none

calibrate:
  enabled: false
propagate:
  enabled: false
refine:
  _target_: stages.quantize.data_free.NoRefinement
solver:
  enabled: false
