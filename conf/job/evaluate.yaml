# @package _global_
job:
  _target_: stages.jobs.evaluate.Evaluate
  stages: [load, data, job]
  quantized_path: null
  # How many of the samples the layers are compared on.
  layer_samples: 32
# Nothing is fitted, so every sample scores.
data:
  holdout: 0
