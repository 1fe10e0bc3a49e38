"""Where runs are kept. Those under `runs` are the user's; only those under `lab` are pruned."""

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

LAB_RUNS = 100
LAB_BYTES = 1 << 30
_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")

Shelf = Literal["runs", "lab"]


def home() -> Path:
    return Path(os.environ.get("ACTLAB_HOME") or user_data_path("actlab")).expanduser().absolute()


def new_folder(shelf: Shelf = "runs") -> Path:
    """An unused path. Its name is the run's id, which sorts by time."""
    return home() / shelf / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def find(run_id: str, shelves: Sequence[Shelf] = ("runs", "lab")) -> Path | None:
    """The folder of a run in the home. Anything but an id finds nothing, so links may carry one."""
    folders = [home() / shelf / run_id for shelf in shelves if _ID.fullmatch(run_id)]
    return next((folder for folder in folders if (folder / format.HEADER).exists()), None)


def folders(shelf: Shelf = "runs") -> list[Path]:
    """Newest first."""
    return sorted((path.parent for path in home().glob(f"{shelf}/*/{format.HEADER}")), reverse=True)


def prune_lab() -> None:
    """Remove the oldest of the Lab's throw-away runs, beyond LAB_RUNS or LAB_BYTES."""
    size = 0
    ours = (folder for folder in home().glob("lab/*") if _ID.fullmatch(folder.name))
    for count, folder in enumerate(sorted(ours, reverse=True)):
        try:
            if (count >= LAB_RUNS or size > LAB_BYTES) and not has_writer(folder):
                shutil.rmtree(folder)
            else:
                size += sum(entry.stat().st_size for entry in os.scandir(folder))
        except OSError:  # a writer or another pruner got there first
            continue
