"""Executes a config: the runner, the run directory and the cache."""
