"""The Guide's markup, and its cards for textbook claims."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import streamlit as st

from actlab.charts import guide as charts
from actlab.guide.claims import Claim
from actlab.guide.results import Result
from actlab.jobs.client import Job
from actlab.report import html
from actlab.settings.experiment import Experiment
from ui import browser, show
from ui.link import open_in_lab
from ui.tab import Tab

TICK_SECONDS = 0.15


def awaiting(name: str, draw: Callable[[], object], *jobs: Job) -> None:
    """Draw now, and again when the jobs have ended."""
    browser.ticking(name, draw, TICK_SECONDS, lambda: any(job.live for job in jobs))


@cache
def _macros() -> Any:
    return html.templates().from_string(_beside("guide.html")).module


def _beside(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def styles() -> None:
    st.html(f"<style>{_beside('guide.css')}</style>")


def part(name: str, *arguments: object) -> None:
    """One of the macros in guide.html."""
    st.html(str(getattr(_macros(), name)(*arguments)))


def card(tab: Tab, name: str, claim: Claim) -> None:
    job = tab.jobs.get(slot := f"claim_{name}")
    running = job is not None and job.live
    # The last result stays until the next has come.
    ask: Any = partial(tab.start, "claim", {"name": name}, slot=slot, results=job and job.results)
    with st.container(border=True, key=slot):
        with st.container(horizontal=True, vertical_alignment="center"):
            part("claim", claim)
            st.button(
                "Running…" if running else "Run again" if job else "Show me",
                key=f"show_{name}", width=120, disabled=running, on_click=ask,
                icon=":material/replay:" if job else ":material/play_arrow:",
            )  # fmt: skip
        if job:
            if running and not job.live:  # it ended while the button was drawn
                st.rerun()
            awaiting(slot, lambda: _result(tab, name, job), job)


def _result(tab: Tab, name: str, job: Job) -> None:
    if error := job.error:
        show.problem(error)
    if error or not job.results:
        return
    result = Result(**job.results)
    plot = result.plot
    words, picture = st.columns(2, gap="medium")
    with words:
        part("result", result)
        if result.experiments:
            _lab_buttons(tab, name, result)
    with picture, st.container(gap="xsmall"):
        drawn = charts.evidence(plot.question, plot.scale, plot.along, len(plot.points))
        show.part("title", name, drawn.question, drawn.note)
        show.part("key", charts.series_colours(plot.points))
        show.chart(f"claim_{name}", drawn, plot.points)


def _lab_buttons(tab: Tab, name: str, result: Result) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        st.caption("Open in the Lab:", width="content")
        for label, settings in result.experiments.items():
            if st.button(label, key=f"lab_{name}_{label}"):
                open_in_lab(tab, Experiment(**settings))
