# @package _global_
# For language models: 4-bit and 8-bit weights under float activations, rounded to suit real text.
# Give solver.max_bytes or solver.max_kl. docs/language-models.md has the rest.
defaults:
  - override /rewrite: llm
  - override /data: llm
  - override /refine: llm
  - override /solver: llm
  - override /quantize: llm
  - override /dump: llm

calibrate:
  enabled: false
propagate:
  enabled: false
