# @package _global_
# The quickest safe result: one calibration pass and nearest rounding.
defaults:
  - override /refine: none
  - override /solver: none

dump:
  layer_errors: false
