"""Activation Lab: see what an activation does inside a network, why it fails, and what fixes it."""

import random
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actlab.diagnose import Finding
    from actlab.errors import InputError
    from actlab.inspection import inspect
    from actlab.revival import revive
    from actlab.run import Run, load
    from actlab.settings.experiment import Experiment
    from actlab.settings.fields import Event
    from actlab.store.format import Fix
    from actlab.studies.fixes import try_fixes
    from actlab.studies.sweep import compare, stress, sweep
    from actlab.studies.train import train
    from actlab.tasks.task import Task
    from actlab.watching.run import watch

# Names are imported on first use, so that the pages and `actlab --help` do not wait for torch.
_HOMES = {
    "Event": "actlab.settings.fields",
    "Experiment": "actlab.settings.experiment",
    "Finding": "actlab.diagnose",
    "Fix": "actlab.store.format",
    "InputError": "actlab.errors",
    "Run": "actlab.run",
    "Task": "actlab.tasks.task",
    "compare": "actlab.studies.sweep",
    "inspect": "actlab.inspection",
    "load": "actlab.run",
    "revive": "actlab.revival",
    "stress": "actlab.studies.sweep",
    "sweep": "actlab.studies.sweep",
    "train": "actlab.studies.train",
    "try_fixes": "actlab.studies.fixes",
    "watch": "actlab.watching.run",
}
__all__ = [
    "Event", "Experiment", "Finding", "Fix", "InputError", "Run", "Task",
    "compare", "inspect", "load", "revive", "stress", "sweep", "train", "try_fixes", "watch",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'actlab' has no attribute {name!r}")
    _import_rich_without_drawing()
    return getattr(import_module(_HOMES[name]), name)


def _import_rich_without_drawing() -> None:
    """Importing Rich draws a number from `random`, which the user may have seeded by now."""
    if "rich.style" not in sys.modules:
        state = random.getstate()
        import_module("rich.style")
        random.setstate(state)


def __dir__() -> list[str]:
    return __all__
