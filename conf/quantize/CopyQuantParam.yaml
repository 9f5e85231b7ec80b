# Gives named tensors the scale and zero point of others.
defaults:
  - _without_data

_target_: stages.quantize.direct.Direct
algorithm: CopyQuantParam
selected: {CopyQuantParam: true}
