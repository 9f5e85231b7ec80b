"""Graph rewrites: functions from a model to an equivalent model."""
