_target_: pipeline.targets.litert.LiteRT
