_target_: stages.load.target.SelectTarget
name: litert
