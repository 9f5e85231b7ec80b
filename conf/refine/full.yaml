_target_: stages.refine.steps.Refine
