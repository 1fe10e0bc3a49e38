"""What the pages that train many runs share: starting a study, and saying what went wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import streamlit as st

from actlab.errors import InputError
from actlab.jobs.client import Job
from actlab.report.outcomes import Outcome
from actlab.settings.grid import Grid
from ui import own_data, show, uploads
from ui.link import open_in_lab
from ui.tab import Tab

REASONS = 3  # shown, of those for which runs were left out


def grid(tab: Tab, axes: dict[str, Any], **options: Any) -> Grid:
    """A rate changed in mid-run would override a varied one, so events are dropped. So is one
    file's target, where the data varies."""
    own = own_data.reading(tab, "") if "dataset" in axes else {}
    made = Grid(tab.experiment.replace(events=(), **own), axes, lenient=True, **options)
    for dataset in made.datasets:
        uploads.check_allowed(dataset)
    return made


def shared_settings(grid: Grid) -> dict[str, Any]:
    """Without those that it varies, so that a change in them starts nothing again."""
    return {name: value for name, value in grid.base.settings().items() if name not in grid.varied}


def arguments(grid: Grid) -> dict[str, Any]:
    return {"experiment": shared_settings(grid), "axes": grid.axes, "own_init": grid.own_init}


def outcomes(job: Job) -> dict[int, Outcome]:
    return {int(index): row for index, row in job.results.items()}


@contextmanager
def or_refused(tab: Tab, slot: str) -> Iterator[None]:
    """On bad input, end the page's job, say why, and draw nothing more."""
    try:
        yield
    except InputError as error:
        tab.cancel(slot)
        show.problem(error)
        st.stop()


def trouble(job: Job | None) -> str | None:
    """Why the study failed, or why some of its runs are left out."""
    if job is None:
        return None
    refused = [row["evidence"] for row in job.results.values() if row["state"] == "refused"]
    if job.error or not refused:
        return job.error
    reasons = [reason.rstrip(".") + "." for reason in dict.fromkeys(refused)][:REASONS]
    count = "1 run is" if len(refused) == 1 else f"{len(refused):,} runs are"
    return f"{count} left out. {' '.join(reasons)}"


def state(job: Job) -> object:
    """For `ticking`: true while it trains, and different once there is more trouble to show."""
    return job.live and [trouble(job)]


def show_trouble(tab: Tab, job: Job) -> None:
    with st.container():
        if text := trouble(job):
            show.problem(text)
        if job.error:
            st.button("Train again", on_click=tab.cancel, args=(job.kind,))


def open_cell(tab: Tab, grid: Grid, job: Job, index: int) -> None:
    """A cell that is not possible has its reason on the page already."""
    if job.results.get(str(index), {}).get("state") != "refused":
        with or_refused(tab, job.kind):
            open_in_lab(tab, grid.experiment(grid.cell(index)))
