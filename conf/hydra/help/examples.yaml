# The page that --help prints.
app_name: circle-quant
header: ""
footer: ""
template: |
  circle-quant: a post-training quantizer for Circle (.circle) and LiteRT (.tflite) models.

  Usage: python -m pipeline [-m] [GROUP=OPTION ...] [KEY=VALUE ...]

  Each run writes model.circle or model.tflite, report.html and result.json to a new folder
  in outputs/. Without model.path or model=NAME, a command works on the bundled demo.

  == Quantize ==
    python -m pipeline                                  # the demo
    python -m pipeline model.path=net.tflite data.path=samples.npz
    python -m pipeline model.path=net.tflite data.path=photos data.scale=1/255
    python -m pipeline model=foo                        # path and data in conf/model/foo.yaml
    python -m pipeline experiment=fast                  # the quickest safe result
    python -m pipeline quantize.allow_float=false       # integers only, for an NPU's delegate
    python -m pipeline experiment=npu                   # uint8 and int16, for ONE's NPU back ends
    python -m pipeline experiment=microcontroller       # for TFLM, with C sources
    python -m pipeline target=ethos_u                   # for Arm's Ethos-U, compiled by Vela
    python -m pipeline experiment=llm model.path=lm.tflite data.path=tokens.npy
    python -m pipeline experiment=one                   # the numbers of Samsung ONE's own tools
    python -m pipeline quantize=QuantizeWeights         # weights only; needs no data

  == Mix precisions, to an error goal or within a budget ==
    python -m pipeline solver.min_sqnr_db=30
    python -m pipeline solver.max_wide_share=0.2
    python -m pipeline target=litert solver.min_speedup=1.1
    python -m pipeline solver=bisection solver.qerror_ratio=0.5

  == Sweep, to summary.csv and report.html ==
    python -m pipeline -m solver=bisection solver.qerror_ratio=0.1,0.5,0.9
    python -m pipeline -m calibrate=minmax,percentile hydra/launcher=joblib

  == Inspect and review ==
    python -m pipeline job=operators                    # list the model's operators
    python -m pipeline job=evaluate model=foo job.quantized_path=net_int8.tflite
    python -m pipeline job=profile target=litert        # time its operators, for solver.cost_table
    python -m pipeline job=diff job.before_path=outputs/old job.after_path=outputs/new
    python -m pipeline job=reproduce job.run_path=outputs/old
    python -m pipeline job=check job.paths=conf         # validate configs without running them
    python -m pipeline job=import job.path=net.cfg      # turn onecc's file into an experiment
    python -m pipeline --cfg job experiment=npu         # print every key, and run nothing

  == Main keys ==
    model.path                   the float model
    model.input_shapes           fixes dynamic sizes, as in [[1,224,224,3]]
    data.path                    samples: an .npz with one array for each input, or a folder of images
    data.scale, mean, std        for images: value = (pixel * scale - mean) / std
    data.validation_path         samples for scoring; else a part of data.path is held back
    target                       litert, circle, onert, tflm or ethos_u; by default the model's format
    quantize.granularity         channel or layer
    quantize.weight_bits         8 or 4
    quantize.input_type          the type of the model's inputs; output_type likewise
    quantize.quant_config        precisions by layer, in ONE's JSON form
    solver.min_sqnr_db           a goal: the least SQNR of any output
    solver.max_error             a goal: the most mean absolute error
    solver.qerror_ratio          a goal: from 0 (the wide error) to 1 (the 8-bit error)
    solver.max_kl                a goal for experiment=llm: the next token's KL divergence
    solver.max_wide_share        a budget: the share of multiply-accumulates over 8 bits
    solver.max_bytes             a budget: the model's size; max_activation_bytes likewise
    solver.min_speedup           a budget: how many times as fast as float, by predicted time
    solver.levels                the modes to choose from, such as [8,16] or [8,dynamic8,weights16]
    dump.min_sqnr_db             the floor under which any run fails, or null
    dump.report                  whether to write report.html
    threads                      the threads of one run; null is every core
    hydra.run.dir                the run's folder; hydra.sweep.dir is a sweep's

  == Groups ==
  Add an option as conf/GROUP/OPTION.yaml in the working directory.

  $APP_CONFIG_GROUPS
  --hydra-help lists the other flags. The manual is in docs/.
