"""Reads the model, the target and the samples."""
