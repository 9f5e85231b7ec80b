"""Turns YAML files and overrides into a config, with Hydra."""
