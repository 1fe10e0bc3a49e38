"""The runs that a user has kept or watched. It needs no Streamlit."""

import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from actlab.errors import InputError
from actlab.report import tables
from actlab.run import Run, load
from actlab.store import format, home
from actlab.store.folder import FolderReader, has_writer, write_whole
from ui.common.tab import Tab
from ui.runs.entries import SORT_KEYS, RunEntry, entry_for

READING_SECONDS = 0.5  # spent on new runs in one redraw, so that a long list does not freeze it
LARGEST_FIRST = ("Score", "Steps", "Started")  # on the first click on these headings


class ListOrder(NamedTuple):
    """The heading by which the list is sorted, and in which direction."""

    heading: str
    descending: bool


NEWEST_FIRST = ListOrder("Started", descending=True)


@dataclass(eq=False)
class Library:
    """The Runs page's state: the list's order and selection, and the runs that are open.

    A run's id is the name of its folder.
    """

    tab: Tab
    order: ListOrder = NEWEST_FIRST
    selected_ids: list[str] = field(default_factory=list)
    ids_to_delete: list[str] = field(default_factory=list)  # until the user confirms
    _open_runs: dict[str, Run] = field(default_factory=dict)

    def search(self, text: str) -> tuple[list[RunEntry], int]:
        """Return the matching entries in order, and how many runs have not been read yet.

        A run that no longer shows is deselected, so that it cannot be deleted unseen.
        """
        folders = home.folders()
        entries = _read_entries(folders)
        matches = [entry for entry in entries if entry.matches(text)]
        matches.sort(key=SORT_KEYS[self.order.heading], reverse=self.order.descending)
        shown_ids = {entry.id for entry in matches}
        self.selected_ids = [run_id for run_id in self.selected_ids if run_id in shown_ids]
        return matches, len(folders) - len(entries)

    def sort_by(self, heading: str) -> None:
        """Act on a click on a heading. A second click reverses the order."""
        if heading == self.order.heading:
            self.order = ListOrder(heading, descending=not self.order.descending)
        else:
            self.order = ListOrder(heading, descending=heading in LARGEST_FIRST)

    def toggle_selected(self, run_id: str) -> None:
        if run_id in self.selected_ids:
            self.selected_ids = [other for other in self.selected_ids if other != run_id]
        else:
            self.selected_ids = [*self.selected_ids, run_id]

    def open(self, run_ids: Iterable[str]) -> dict[str, Run | InputError]:
        """Return each run with its newest frames, or why it cannot be opened.

        Only these runs stay in memory.
        """
        with self.tab.lock:
            results = {run_id: self._load_or_refresh(run_id) for run_id in run_ids}
            self._open_runs = {
                run_id: run for run_id, run in results.items() if isinstance(run, Run)
            }
            return results

    def delete(self, run_ids: Iterable[str]) -> None:
        """Delete runs, except those that are still being written."""
        for run_id in run_ids:
            folder = folder_of(run_id)
            if folder is not None and not has_writer(folder):
                shutil.rmtree(folder, ignore_errors=True)

    def _load_or_refresh(self, run_id: str) -> Run | InputError:
        folder = folder_of(run_id)
        if folder is None:
            return InputError(f"There is no run {run_id[:40]} here. It may have been deleted.")
        run = self._open_runs.get(run_id)
        try:
            if run is None:
                return load(folder)
            has_new_fixes = not run.fixes and (folder / format.FIXES).exists()
            if has_new_fixes:
                return load(folder)
            run.refresh()
            return run
        except (InputError, OSError) as error:
            return InputError(str(error))


def _read_entries(folders: list[Path]) -> list[RunEntry]:
    """Return the entries that are cached or can be read in time, each with what sets it apart."""
    deadline = time.monotonic() + READING_SECONDS
    entries = []
    for folder in folders:
        entry = entry_for(folder, may_read=time.monotonic() < deadline)
        if entry is not None:
            entries.append(entry)
    differences = tables.differences([entry.experiment for entry in entries])
    return [replace(entry, differs=text) for entry, text in zip(entries, differences, strict=True)]


def folder_of(run_id: str) -> Path | None:
    """Return a run's folder. Only a name in the list matches, so a link cannot lead elsewhere."""
    return next((folder for folder in home.folders() if folder.name == run_id), None)


def keep(run: Run) -> Path:
    """Save a run for good, and return its folder. An earlier copy is brought up to date."""
    files = run.snapshot().files()
    frames = files[format.FRAMES]
    for folder in home.folders():
        with suppress(InputError, OSError):
            if FolderReader(folder).header().created != run.created:
                continue
            # Frames are only ever appended, so the shorter copy is the start of the longer.
            kept_frames = (folder / format.FRAMES).read_bytes()
            if frames.startswith(kept_frames) and not has_writer(folder):
                _overwrite_all_but_the_name(folder, files)
                return folder
            if kept_frames.startswith(frames):
                return folder
    return run.save()


def _overwrite_all_but_the_name(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        if name != format.NAME:  # the user may have renamed the copy
            write_whole(folder / name, content)
