_target_: stages.calibrate.ranges.Calibrate
mode: moving_average
