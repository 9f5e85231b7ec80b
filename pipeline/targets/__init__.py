"""The targets. Each owns its kernel table, its rewrites and its runtime."""

from pipeline.targets.kernel import Kernel, Tie
from pipeline.targets.runtime import Runtime
from pipeline.targets.target import Target

__all__ = ["Kernel", "Runtime", "Target", "Tie"]
