# Gives named tensors the scale and zero point of others.
defaults:
  - _without_data

_target_: stages.quantize.data_free.DataFree
algorithm: CopyQuantParam
