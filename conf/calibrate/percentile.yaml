_target_: stages.calibrate.ranges.Calibrate
mode: percentile
