"""Reads and writes model files and data sets. No other code knows their formats."""
