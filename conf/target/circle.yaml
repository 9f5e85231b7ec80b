_target_: pipeline.targets.circle.Circle
