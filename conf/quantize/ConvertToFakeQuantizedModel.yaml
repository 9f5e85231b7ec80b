# A float model that rounds wherever the integer one does.
defaults:
  - _without_data

_target_: stages.quantize.direct.Direct
algorithm: ConvertToFakeQuantizedModel
selected: {ConvertToFakeQuantizedModel: true}
