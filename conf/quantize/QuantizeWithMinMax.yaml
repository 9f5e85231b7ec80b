_target_: stages.quantize.minmax.QuantizeWithMinMax
algorithm: QuantizeWithMinMax
selected: {QuantizeWithMinMax: true}
