"""Holds the jobs other than `quantize`: check, diff, evaluate, operators and reproduce."""
