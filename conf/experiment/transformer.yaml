# @package _global_
# For transformers on LiteRT. A few channels of their activations are far larger than the rest,
# which 8 bits cannot hold: the activations are int16, and the weights stay int8.
defaults:
  - override /target: litert

quantize:
  output_model_dtype: int16
solver:
  # A layer that misses the goal at 16 bits may stay float.
  levels: [16, 32]
