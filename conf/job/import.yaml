# Turns the quantize step of onecc's .cfg or workflow JSON into an experiment file.
_target_: stages.jobs.importing.Import
stages: [job]
path: null
