# A float model that rounds wherever the integer one does.
defaults:
  - _without_data

_target_: stages.quantize.data_free.DataFree
algorithm: ConvertToFakeQuantizedModel
