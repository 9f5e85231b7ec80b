# @package _global_
# For LiteRT for Microcontrollers: all int8, the inputs and outputs too, and also written as
# C sources for the firmware (model_data.c and the headers beside it).
defaults:
  - override /target: tflm

quantize:
  input_type: int8
  output_type: int8
  allow_float: false
  follow_metadata: false
solver:
  levels: [8]
dump:
  c_array: true
