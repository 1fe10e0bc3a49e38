"""Attaches to a user's own model and loop, and records the same frames as the engine."""

from actlab.watching.run import WatchedRun, watch

__all__ = ["WatchedRun", "watch"]
