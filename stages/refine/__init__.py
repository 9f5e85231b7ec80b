"""The refine stage lowers the error of the default mode."""
