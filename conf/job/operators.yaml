# Lists the model's operators, as circle-operator does.
_target_: stages.jobs.operators.ListOperators
stages: [load, job]
codes: true
names: true
all_graphs: false
