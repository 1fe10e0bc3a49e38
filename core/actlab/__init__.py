"""Activation Lab: see what an activation does inside a network, why it fails, and what fixes it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from actlab.diagnose import Finding
    from actlab.errors import InputError
    from actlab.experiment import Event, Experiment
    from actlab.runs.fix import Fix
    from actlab.runs.run import Run, load
    from actlab.studies.compare import compare
    from actlab.studies.fixes import try_fixes
    from actlab.studies.sweep import sweep
    from actlab.studies.train import train
    from actlab.watching import watch

# Names are imported on first use, so that the pages and `actlab --help` do not wait for torch.
_HOMES = {
    "Event": "experiment",
    "Experiment": "experiment",
    "Finding": "diagnose",
    "Fix": "runs.fix",
    "InputError": "errors",
    "Run": "runs.run",
    "compare": "studies.compare",
    "load": "runs.run",
    "sweep": "studies.sweep",
    "train": "studies.train",
    "try_fixes": "studies.fixes",
    "watch": "watching",
}
__all__ = [
    "Event", "Experiment", "Finding", "Fix", "InputError", "Run",
    "compare", "load", "sweep", "train", "try_fixes", "watch",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'actlab' has no attribute {name!r}")
    return getattr(import_module(f"actlab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
