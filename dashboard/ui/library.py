"""The runs that a user has kept or watched. It needs no Streamlit."""

import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from actlab.errors import InputError
from actlab.metrics import number
from actlab.report import tables
from actlab.report.outcomes import final_score
from actlab.run import Run, load
from actlab.settings.task import AnySettings
from actlab.store import format, home
from actlab.store.folder import Reader, has_writer, write_whole
from ui.tab import Tab

READING_SECONDS = 0.5  # spent on new runs in one redraw of the list
NEVER = datetime.fromtimestamp(0, UTC)
STATUSES = {"stopped": "stopped early", "": "unreadable"}


@dataclass(frozen=True)
class Entry:
    """A run's row in the list. One that cannot be read has the reason as its name."""

    id: str
    name: str
    state: str = ""
    label: str = ""
    score: float = np.nan
    steps: int = 0
    status: str = ""
    created: datetime = NEVER
    experiment: AnySettings | None = None
    differs: str = ""  # its settings that most of the others do not share

    @property
    def cells(self) -> list[str]:
        """Under the headings of ORDERS."""
        verdict = self.label + " so far" * (self.status in ("running", "stopped"))
        started = f"{self.created.astimezone():%Y-%m-%d %H:%M}" if self.status else ""
        score, status = number(self.score, ".3f"), STATUSES.get(self.status, self.status)
        return [self.name, verdict, score, self.differs, f"{self.steps:,}", status, started]


ORDERS: dict[str, Callable[[Entry], Any]] = {
    "Name": lambda own: own.name.casefold(),
    "Verdict": lambda own: own.label,
    "Score": lambda own: np.nan_to_num(own.score, nan=-np.inf),
    "What differs": lambda own: own.differs,
    "Steps": lambda own: own.steps,
    "Status": lambda own: own.status,
    "Started": lambda own: own.created,
}
_read: dict[Path, tuple[tuple, Entry]] = {}  # with the stamp of its files; all tabs share it


@dataclass(eq=False)
class Library:
    """The Runs page's state: the list's order and selection, and the runs that are open."""

    tab: Tab
    order: tuple[str, bool] = ("Started", True)  # a heading, and whether it descends
    selected: list[str] = field(default_factory=list)
    deleting: list[str] = field(default_factory=list)  # until the user confirms
    _open: dict[str, Run] = field(default_factory=dict)

    def listed(self, search: str) -> tuple[list[Entry], int]:
        """The entries that hold every word of the search, and how many runs are still unread."""
        folders, deadline = home.folders(), time.monotonic() + READING_SECONDS
        entries = [own for f in folders if (own := _entry(f, time.monotonic() < deadline))]
        differences = tables.differences([own.experiment for own in entries])
        entries = [
            replace(own, differs=text) for own, text in zip(entries, differences, strict=True)
        ]
        words, (heading, descending) = search.casefold().split(), self.order
        found = [own for own in entries if all(word in _text(own) for word in words)]
        shown = {own.id for own in found}
        self.selected = [run_id for run_id in self.selected if run_id in shown]
        return sorted(found, key=ORDERS[heading], reverse=descending), len(folders) - len(entries)

    def sort_by(self, heading: str) -> None:
        first_descends = heading in ("Score", "Steps", "Started")
        self.order = heading, not self.order[1] if heading == self.order[0] else first_descends

    def toggle(self, run_id: str) -> None:
        without = [own for own in self.selected if own != run_id]
        self.selected = without if run_id in self.selected else [*without, run_id]

    def runs(self, ids: Iterable[str]) -> dict[str, Run | InputError]:
        """Each brought up to date, or why it cannot be opened. Only these stay in memory."""
        with self.tab.lock:
            found = {run_id: self._run(run_id) for run_id in ids}
            self._open = {run_id: run for run_id, run in found.items() if isinstance(run, Run)}
            return found

    def delete(self, ids: Iterable[str]) -> None:
        """All but those that are still being written."""
        for folder in filter(None, map(folder_of, ids)):
            if not has_writer(folder):
                shutil.rmtree(folder, ignore_errors=True)

    def _run(self, run_id: str) -> Run | InputError:
        if (folder := folder_of(run_id)) is None:
            return InputError(f"There is no run {run_id[:40]} here. It may have been deleted.")
        run = self._open.get(run_id)
        try:
            if run is None or (not run.fixes and (folder / format.FIXES).exists()):
                return load(folder)
            run.refresh()
            return run
        except (InputError, OSError) as error:
            return InputError(str(error))


def folder_of(run_id: str) -> Path | None:
    """Only a name that is in the list matches, so a link cannot lead elsewhere."""
    return next((folder for folder in home.folders() if folder.name == run_id), None)


def keep(run: Run) -> Path:
    """Save a run for good. If it was kept before, that copy is brought up to date."""
    files = run.snapshot().files()
    for folder in home.folders():
        with suppress(InputError, OSError):
            if Reader(folder).header().created != run.created:
                continue
            kept = (folder / format.FRAMES).read_bytes()
            if files[format.FRAMES].startswith(kept) and not has_writer(folder):
                for name in (name for name in files if name != format.NAME):
                    write_whole(folder / name, files[name])
                return folder
            if kept.startswith(files[format.FRAMES]):
                return folder
    return run.save()


def _text(entry: Entry) -> str:
    described = entry.experiment.describe() if entry.experiment else ""
    return " ".join([*entry.cells, described]).casefold()


def _entry(folder: Path, may_read: bool) -> Entry | None:
    """A writer can die without touching a file, so whether there is one is part of the stamp."""
    stamp: tuple = (has_writer(folder),)
    for name in (format.HEADER, format.FRAMES, format.NAME):
        with suppress(OSError):
            stamp += ((folder / name).stat().st_mtime_ns, (folder / name).stat().st_size)
    known, entry = _read.get(folder, ((), None))
    if known != stamp and may_read:
        _read[folder] = stamp, (entry := _summarised(folder))
    return entry


def _summarised(folder: Path) -> Entry:
    try:
        run = load(folder)
    except InputError as error:
        return Entry(folder.name, str(error))
    steps = int(run.recording.steps.max(initial=0))
    return Entry(
        folder.name,
        run.name,
        run.state,
        run.diagnosis.label,
        final_score(run),
        steps,
        run.status,
        run.created,
        run.experiment,
    )
