_target_: stages.load.target.SelectTarget
name: onert
