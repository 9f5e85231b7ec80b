"""One table of operator rules for each target."""

from pipeline.targets.rule import Rule, Tie
from pipeline.targets.target import FLOAT, Granularity, Precision, Target

__all__ = ["FLOAT", "Granularity", "Precision", "Rule", "Target", "Tie"]
