"""Measures the range of each activation."""
