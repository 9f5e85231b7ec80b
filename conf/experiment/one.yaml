# @package _global_
# ONE's own numbers: its calibration and rounding, no refinement and no floor.
defaults:
  - override /target: circle
  - override /calibrate: percentile
  - override /refine: none
  - override /solver: none

data:
  holdout: 0
calibrate:
  # one-quantize records on rounded weights, and circle-mpqsolver on the original ones.
  rounded_weights: ${not:${solver.searches}}
quantize:
  guards: false
  portable: false
dump:
  min_sqnr_db: null
  layer_errors: false
