_target_: stages.solve.sensitivity.Sensitivity
