"""What the pages that train many runs share: starting a study, and saying what went wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import streamlit as st

from actlab.errors import InputError
from actlab.jobs.client import Job
from actlab.report.outcomes import Outcome
from actlab.settings.grid import Grid
from ui.common import link, own_data, show, uploads
from ui.common.tab import Tab

REDRAW_SECONDS = 0.25
MOST_REASONS_SHOWN = 3  # for which runs were left out


def make_grid(tab: Tab, axes: dict[str, Any], *, most_runs: int, own_init: bool) -> Grid:
    """Return the grid that varies the tab's experiment along some axes."""
    # A learning rate that was changed in mid-run would override a varied one.
    resets: dict[str, Any] = {"events": ()}
    if "dataset" in axes:  # one file's target and columns mean nothing in another
        resets |= own_data.DEFAULT_READING
    base = tab.experiment.replace(**resets)
    grid = Grid(base, axes, most=most_runs, own_init=own_init, lenient=True)
    for dataset in grid.datasets:
        uploads.check_allowed(dataset)
    return grid


def fixed_settings(grid: Grid) -> dict[str, Any]:
    """Return the settings that a grid does not vary. Only a change in these restarts its job."""
    return {name: value for name, value in grid.base.settings().items() if name not in grid.varied}


def job_arguments(grid: Grid) -> dict[str, Any]:
    return {"experiment": fixed_settings(grid), "axes": grid.axes, "own_init": grid.own_init}


def outcomes(job: Job) -> dict[int, Outcome]:
    """Return the outcomes so far, by position in the grid. JSON had made those keys text."""
    return {int(position): outcome for position, outcome in job.results.items()}


@contextmanager
def stop_on_bad_input(tab: Tab, slot: str) -> Iterator[None]:
    """On an `InputError`, cancel the job in a slot, say why, and draw nothing more."""
    try:
        yield
    except InputError as error:
        tab.cancel_job(slot)
        show.problem(error)
        st.stop()


def error_message(job: Job | None) -> str | None:
    """Return why a study failed, or why some of its runs are left out."""
    if job is None:
        return None
    if job.error:
        return job.error
    reasons = [
        outcome["evidence"] for outcome in job.results.values() if outcome["state"] == "refused"
    ]
    if not reasons:
        return None
    distinct_reasons = list(dict.fromkeys(reasons))[:MOST_REASONS_SHOWN]
    sentences = " ".join(reason.rstrip(".") + "." for reason in distinct_reasons)
    count = "1 run is" if len(reasons) == 1 else f"{len(reasons):,} runs are"
    return f"{count} left out. {sentences}"


def show_errors(tab: Tab, job: Job) -> None:
    """Draw a study's error message, and after a failure a button to start again."""
    with st.container():
        message = error_message(job)
        if message:
            show.problem(message)
        if job.error:
            st.button("Train again", on_click=tab.cancel_job, args=(job.kind,))


def live_state(job: Job) -> object:
    """Return a study's state for `browser.ticking`. It changes when there is a new error."""
    return ("training", error_message(job)) if job.live else False


def open_cell(tab: Tab, grid: Grid, job: Job, position: int) -> None:
    """Open one run in the Lab, unless it is not possible: the page already says why."""
    outcome = job.results.get(str(position), {})
    if outcome.get("state") == "refused":
        return
    with stop_on_bad_input(tab, job.kind):
        link.open_in_lab(tab, grid.experiment(grid.cell(position)))
