# Float weights, moved onto their integer grid.
defaults:
  - _without_data

_target_: stages.quantize.data_free.DataFree
algorithm: QuantizeDequantizeWeights
