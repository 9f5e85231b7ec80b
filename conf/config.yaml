# This is the order in which the groups are merged: `solver` comes before those that override it.
# The running order follows from what each stage needs and makes.
defaults:
  - schema
  - _self_
  - job: quantize
  - model: demo
  - load: model
  - target: auto
  - rewrite: full
  - data: file
  - calibrate: minmax
  - propagate: full
  - refine: full
  - solver: sensitivity
  - quantize: QuantizeWithMinMax
  - dump: files
  - experiment: null

hydra:
  job:
    name: circle-quant
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${nonce:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${nonce:}
    subdir: ${hydra.job.num}
  job_logging:
    formatters:
      plain:
        format: "%(message)s"
    handlers:
      console:
        formatter: plain
        level: INFO
      file:
        encoding: utf-8
    loggers:
      circle-quant:
        level: DEBUG
      hydra.utils:
        level: CRITICAL
