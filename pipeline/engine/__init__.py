"""Runs graphs on LiteRT: in float, with rounding, or on its integer kernels."""
