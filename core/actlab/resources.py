"""Finds the files that ship with the package."""

from pathlib import Path
from typing import Literal


def folder(name: Literal["assets", "dashboard"]) -> Path:
    """A wheel carries these inside the package; a checkout has them at its root."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parents[1] / name
