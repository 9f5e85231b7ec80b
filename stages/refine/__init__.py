"""Lowers the error at the same precision."""
