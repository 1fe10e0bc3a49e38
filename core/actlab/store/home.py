"""Where runs are kept.

The home folder has two shelves. The runs under `runs` are the user's, and are never removed. Those
under `lab` are the Lab's throw-away runs, which are pruned.
"""

import os
import re
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from platformdirs import user_data_path

from actlab.store import format
from actlab.store.folder import has_writer

MAX_LAB_RUNS = 100
MAX_LAB_BYTES = 2**30  # of all the Lab's runs together
RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")  # the date, the time and a random part

Shelf = Literal["runs", "lab"]


def home() -> Path:
    """Return the folder that ACTLAB_HOME names, or else the user's data folder."""
    folder = os.environ.get("ACTLAB_HOME") or user_data_path("actlab")
    return Path(folder).expanduser().absolute()


def new_folder(shelf: Shelf = "runs") -> Path:
    """Return an unused path, without making it. Its name is the run's id, which sorts by time."""
    run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    return home() / shelf / run_id


def find(run_id: str, shelves: Sequence[Shelf] = ("runs", "lab")) -> Path | None:
    """Find a run's folder by its id. Any other text finds nothing, so a link may supply it."""
    if not RUN_ID.fullmatch(run_id):
        return None
    for shelf in shelves:
        folder = home() / shelf / run_id
        if (folder / format.HEADER).exists():
            return folder
    return None


def folders(shelf: Shelf = "runs") -> list[Path]:
    """List the runs' folders on a shelf, newest first."""
    headers = home().glob(f"{shelf}/*/{format.HEADER}")
    return sorted((header.parent for header in headers), reverse=True)


def prune_lab() -> None:
    """Remove the Lab's oldest runs beyond its limits, except for those still being written."""
    run_folders = [folder for folder in home().glob("lab/*") if RUN_ID.fullmatch(folder.name)]
    kept_bytes = 0
    for newer_runs, folder in enumerate(sorted(run_folders, reverse=True)):
        beyond_limits = newer_runs >= MAX_LAB_RUNS or kept_bytes > MAX_LAB_BYTES
        try:
            if beyond_limits and not has_writer(folder):
                shutil.rmtree(folder)
            else:
                kept_bytes += sum(entry.stat().st_size for entry in os.scandir(folder))
        except OSError:  # A writer or another pruner got there first.
            continue
