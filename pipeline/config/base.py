"""Defines what the config of every stage has."""

from dataclasses import dataclass


@dataclass
class StageConfig:
    _target_: str = ""
    enabled: bool = True
