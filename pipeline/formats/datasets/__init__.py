"""Data sets. Each format's reader gives a `Source`; one pass checks it and makes `Samples`."""
