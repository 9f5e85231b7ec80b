"""Model files and data sets: the only code that knows FlatBuffers or HDF5."""
