"""Schedules and lowering rules for XLA:CPU."""
