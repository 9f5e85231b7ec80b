_target_: stages.jobs.check.Check
stages: [job]
# Config files, or folders of them. Without any, the command line's own config is checked.
paths: []
# Whether a missing model or data set is a fault. null: only for the command line's own config.
require_files: null
