"""Decide, then apply: a recipe fills a plan, ties its grids and applies it to a new model."""
