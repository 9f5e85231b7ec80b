_target_: stages.dump.result.Dump
