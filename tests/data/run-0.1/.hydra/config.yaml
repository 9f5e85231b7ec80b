job:
  _target_: ''
  enabled: true
  stages: null
model:
  path: inputs/net.tflite
  data: ${demo_samples:${.path}}
load:
  _target_: stages.load.model.LoadModel
  enabled: true
  path: ${model.path}
target:
  _target_: stages.load.target.SelectTarget
  enabled: true
  name: circle
data:
  _target_: stages.load.data.LoadData
  enabled: true
  path: inputs/net.npz
  format: auto
  labels_file: null
  count: null
  validation_path: null
  validation_format: auto
  validation_labels_file: null
  holdout: 0.2
  seed: ${seed}
  resize: null
  interpolation: bilinear
  channel_order: rgb
  scale: null
  mean: null
  std: null
calibrate:
  _target_: stages.calibrate.ranges.Calibrate
  enabled: true
  mode: minmax
  min_percentile: 1.0
  max_percentile: 99.0
  moving_avg_batch: 16
  moving_avg_const: 0.1
  rounded_weights: false
  recorded: ${dump.recorded}
  quantize: ${quantize}
quantize:
  _target_: stages.quantize.minmax.QuantizeWithMinMax
  enabled: true
  algorithm: QuantizeWithMinMax
  then: []
  input_model_dtype: float32
  output_model_dtype: null
  granularity: null
  tensor_names: []
  scales: []
  zero_points: []
  layer_params: []
  src_tensor_names: []
  dst_tensor_names: []
  input_type: null
  output_type: null
  TF_style_maxpool: false
  save_min_max: false
  quant_config: null
  weight_bits: 8
  hybrid: false
  allow_float: true
  guards: true
  levels: ${solver.levels}
  selected:
    QuantizeWithMinMax: true
  solver: null
propagate:
  _target_: stages.propagate.ties.Propagate
  enabled: true
  mode: full
refine:
  _target_: stages.refine.steps.Refine
  enabled: true
  fuse: true
  equalize: true
  gates: true
  ranges: output
  percentile: 99.99
  rounding: true
  bias_correction: true
  wide_tensors: true
  seed: ${seed}
solver:
  _target_: stages.solve.sensitivity.Sensitivity
  enabled: true
  searches: true
  qerror_ratio: null
  max_error: null
  min_sqnr_db: null
  max_top1_drop: null
  metric: null
  max_metric_drop: null
  max_wide_share: null
  max_bytes: null
  max_activation_bytes: null
  levels: null
  side: auto
  visq_file: null
  cost_table: null
  intermediate_models: ${dump.intermediate_models}
dump:
  _target_: stages.dump.result.Dump
  enabled: true
  min_sqnr_db: 10.0
  recorded: false
  intermediate_models: false
  report: false
  layer_errors: true
  visq: []
  enable_huffman_code: false
  c_array: false
cache:
  enabled: false
  dir: null
  max_bytes: 2147483648
seed: 0
threads: null
