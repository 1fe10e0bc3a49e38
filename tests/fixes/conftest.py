"""Fixes for tasks are tested on the small models and data of the tasks' own tests."""

from tests.tasks.conftest import listed, mlp, plain, rows

__all__ = ["listed", "mlp", "plain", "rows"]
