"""Ties grids across operators."""
