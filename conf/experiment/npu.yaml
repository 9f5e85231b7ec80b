# @package _global_
# For ONE's NPU back ends: uint8 with a scale for each channel, and int16 where the error asks
# for it. No operator stays float, and the inputs and outputs are integers too. A dynamic batch is 1.
defaults:
  - override /target: circle

model:
  batch_size: 1
quantize:
  granularity: channel
  input_type: uint8
  output_type: uint8
  allow_float: false
  portable: false
solver:
  levels: [8, 16]
