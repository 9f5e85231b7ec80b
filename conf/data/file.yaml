_target_: stages.load.data.LoadData
