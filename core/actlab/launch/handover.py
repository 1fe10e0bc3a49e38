"""Takes a script's runs from its process to that of `actlab watch --fix`, which tries the fixes.

So the script exits just as it would under `python`, before any trial starts. The file is written
and read by us alone, in a private temporary folder.
"""

import pickle
from pathlib import Path
from typing import NamedTuple

from actlab.errors import InputError
from actlab.recording import Recording
from actlab.run import Run
from actlab.tasks.task import Task
from actlab.watching.run import WatchedRun


class PackedRun(NamedTuple):
    """A watched run, with its task or else the reason why it has none."""

    name: str
    folder: Path | None
    recording: Recording
    pickled_task: bytes
    obstacle: str


class HandedOverRun(Run):
    """A watched run that has come from another process, together with its task."""

    def __init__(self, packed: PackedRun) -> None:
        super().__init__(packed.recording, name=packed.name)
        self.folder = packed.folder
        self._packed = packed

    def task(self) -> Task:
        if self._packed.obstacle:
            raise InputError(self._packed.obstacle)
        return pickle.loads(self._packed.pickled_task)


def write(runs: list[WatchedRun], file: Path) -> None:
    """This runs in the script's process, as it exits."""
    if runs:
        file.write_bytes(pickle.dumps([_packed(run) for run in runs]))


def _packed(run: WatchedRun) -> PackedRun:
    pickled_task, obstacle = b"", ""
    try:
        pickled_task = pickle.dumps(run.task())
    except InputError as error:
        obstacle = str(error)
    return PackedRun(run.name, run.folder, run.recording, pickled_task, obstacle)


def try_fixes_for(file: Path, seconds: float | None) -> None:
    """Try fixes for each run, and print them on stderr, like all that is said of a script."""
    # The script's process imports this module as it exits, when these can no longer be imported.
    from actlab import terminal
    from actlab.studies.fixes import try_fixes

    terminal.console.stderr = True
    for run in map(HandedOverRun, pickle.loads(file.read_bytes())):
        terminal.say(f"Trying fixes for {run.name}.", style="bold")
        try:
            try_fixes(run, seconds=seconds)
            terminal.show_fixes(run)
        except InputError as error:
            terminal.say(f"No fixes were tried: {error}.")
