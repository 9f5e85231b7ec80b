"""Runs the target's rewrites on the float model."""
