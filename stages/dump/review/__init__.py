"""The jobs that review configs and runs: check, diff, evaluate and reproduce."""
