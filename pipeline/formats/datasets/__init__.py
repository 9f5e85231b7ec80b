"""Reads data sets. Each format's reader gives a `Dataset`, which becomes checked `Samples`."""
