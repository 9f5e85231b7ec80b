# @package _global_
# Times each operator of the model in each mode on this machine, for solver.cost_table.
job:
  _target_: stages.jobs.profile.Profile
  stages: [load, target, rewrite, data, job]
data:
  holdout: 0
