"""The jobs of the Compare and Map pages, and what has come back from them so far."""

import base64
from dataclasses import dataclass, field
from typing import Any

import streamlit as st

from actlab.experiment import Experiment
from actlab.recording import Recording, Setup
from actlab.runs import format
from actlab.runs.run import Run
from actlab.studies.grid import Grid
from ui import uploads
from ui.tab import Tab
from ui.worker import Job


@dataclass(eq=False)
class _Study:
    tab: Tab
    job: Job | None = None

    def live(self) -> bool:
        return self.job is not None and not self.job.ended

    @property
    def cancelled(self) -> bool:
        return self.job is not None and self.job.cancelled

    def _start(self, kind: str, grid: Grid, arguments: dict[str, Any], again: bool) -> bool:
        """Start a job unless this is the one in hand. Returns whether it did."""
        for dataset in grid.axes.get("dataset", ()):
            uploads.check_allowed(dataset)
        if again or not self.job or self.job.arguments != arguments:
            self.job = self.tab.start(kind, kind, arguments)
            return True
        return False


@dataclass(eq=False)
class Comparison(_Study):
    runs: list[Run] = field(default_factory=list)

    def follow(self, grid: Grid, *, again: bool = False) -> None:
        experiments = list(grid)
        with self.tab.lock:
            arguments = {"experiments": [experiment.settings() for experiment in experiments]}
            if self._start("compare", grid, arguments, again):
                self.runs = [Run(Recording(), experiment) for experiment in experiments]

    def poll(self) -> list[Run]:
        with self.tab.lock:
            for update in self.job.news() if self.job else ():
                recording = self.runs[update["index"]].recording
                if update["setup"]:
                    recording.setup = Setup.model_validate_json(update["setup"])
                raw = base64.b64decode(update["frames"])
                recording.frames += format.decode_frames(raw, recording.setup)[0]
                recording.status = update["status"]
        return self.runs


@dataclass(eq=False)
class PhaseMap(_Study):
    outcomes: dict[int, dict[str, Any]] = field(default_factory=dict)

    def follow(self, grid: Grid, *, again: bool = False) -> None:
        arguments = {
            "experiment": grid.base.settings(),
            "axes": grid.axes,
            "own_init": grid.own_init,
        }
        with self.tab.lock:
            if self._start("map", grid, arguments, again) and not again:
                self.outcomes = {}

    def poll(self) -> dict[int, dict[str, Any]]:
        with self.tab.lock:
            for rows in self.job.news() if self.job else ():
                self.outcomes = self.outcomes | dict(rows)
        return self.outcomes


def open_in_lab(tab: Tab, experiment: Experiment) -> None:
    tab.use(experiment)
    st.switch_page("app_pages/lab.py")
