"""Applies the plan, verifies the model and writes the files of a run."""
