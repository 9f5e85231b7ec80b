_target_: stages.jobs.diff.Diff
stages: [job]
# Each a run directory, or an experiment file, which is then run.
before_path: null
after_path: null
# Compare the configs alone, and run nothing.
keys_only: false
