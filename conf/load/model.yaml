_target_: stages.load.model.LoadModel
