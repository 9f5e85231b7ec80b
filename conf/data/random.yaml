# Seeded noise in place of samples, for a trial run.
_target_: stages.load.data.LoadData
format: random
path: null
