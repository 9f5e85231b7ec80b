_target_: stages.propagate.ties.Propagate
mode: full
