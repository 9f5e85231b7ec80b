# An int8 model as uint8.
defaults:
  - _without_data

_target_: stages.quantize.data_free.DataFree
algorithm: Requantize
input_model_dtype: int8
