_target_: pipeline.targets.auto.Auto
