# @package _global_
# For transformers on LiteRT. A few channels of their activations are far larger than the rest,
# which one 8-bit scale cannot hold: the activations stay float, and the weights are int8.
defaults:
  - override /target: litert

solver:
  # A layer that misses the goal on the dynamic-range kernels computes in float.
  levels: [dynamic8, weights8, weights16, 32]
