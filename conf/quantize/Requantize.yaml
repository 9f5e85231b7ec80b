# An int8 model as uint8.
defaults:
  - _without_data

_target_: stages.quantize.direct.Direct
algorithm: Requantize
selected: {Requantize: true}
input_model_dtype: int8
