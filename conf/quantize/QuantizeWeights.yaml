# Integer weights under float activations.
defaults:
  - _without_data

_target_: stages.quantize.data_free.DataFree
algorithm: QuantizeWeights
