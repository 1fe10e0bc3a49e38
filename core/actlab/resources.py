"""Finds the files that ship with the package."""

from pathlib import Path
from typing import Literal


def folder(name: Literal["assets", "dashboard"]) -> Path:
    """Find a folder, which a wheel carries inside the package and a checkout has at its root."""
    package = Path(__file__).parent
    if (package / name).is_dir():
        return package / name
    checkout_root = package.parents[1]
    return checkout_root / name
