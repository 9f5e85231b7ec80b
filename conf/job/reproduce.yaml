_target_: stages.jobs.reproduce.Reproduce
stages: [job]
run_path: null
# The folder that holds the model and the data now, if they have moved.
inputs_path: null
# Whether a changed input, or another model, fails the run.
strict: true
# Whether the run may import the stages and functions that it names, beyond the bundled ones.
trust_code: false
