_target_: stages.rewrite.stage.Rewrites
