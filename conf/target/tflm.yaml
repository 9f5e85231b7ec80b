_target_: pipeline.targets.tflm.Tflm
