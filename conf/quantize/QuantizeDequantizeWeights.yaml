# Float weights, moved onto their integer grid.
defaults:
  - _without_data

_target_: stages.quantize.direct.Direct
algorithm: QuantizeDequantizeWeights
selected: {QuantizeDequantizeWeights: true}
