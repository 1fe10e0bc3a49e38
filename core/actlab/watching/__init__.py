"""Attaches to a user's own model and loop, and records the same frames as the engine."""

from actlab.watching.inspection import inspect
from actlab.watching.revival import revive
from actlab.watching.run import WatchedRun, watch

__all__ = ["WatchedRun", "inspect", "revive", "watch"]
