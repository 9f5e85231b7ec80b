# Sets the scale and zero point of named tensors.
defaults:
  - _without_data

_target_: stages.quantize.data_free.DataFree
algorithm: ForceQuantParam
