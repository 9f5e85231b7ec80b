# @package _global_
# Shared by the algorithms that work on the model alone.
defaults:
  - override /solver: none

calibrate:
  enabled: false
propagate:
  enabled: false
refine:
  enabled: false
solver:
  enabled: false
