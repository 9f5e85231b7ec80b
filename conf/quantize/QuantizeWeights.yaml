# Integer weights under float activations.
defaults:
  - _without_data

_target_: stages.quantize.direct.Direct
algorithm: QuantizeWeights
selected: {QuantizeWeights: true}
