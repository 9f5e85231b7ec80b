# Widens the variance of each LayerNorm and the exponent of each spelled-out softmax.
_target_: stages.solve.pattern.Pattern
layernorm: true
softmax: true
