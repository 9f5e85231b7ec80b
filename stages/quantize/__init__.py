"""The algorithms of CircleQuantizer."""
