"""Chooses the precision of each layer."""
