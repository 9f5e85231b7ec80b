_target_: stages.quantize.minmax.QuantizeWithMinMax
algorithm: QuantizeWithMinMax
