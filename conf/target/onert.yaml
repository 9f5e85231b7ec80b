_target_: pipeline.targets.onert.Onert
