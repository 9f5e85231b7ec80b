"""Calibrated rounding: weights and biases chosen to suit real inputs."""
