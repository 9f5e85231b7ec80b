# Sets the scale and zero point of named tensors.
defaults:
  - _without_data

_target_: stages.quantize.direct.Direct
algorithm: ForceQuantParam
selected: {ForceQuantParam: true}
