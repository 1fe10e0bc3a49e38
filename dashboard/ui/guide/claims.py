"""The Guide's cards for textbook claims. Each runs an experiment, and shows what it measured."""

import streamlit as st

from actlab.charts import guide as charts
from actlab.guide.claims import Claim
from actlab.guide.results import ClaimResult
from actlab.jobs.client import Job
from actlab.settings.experiment import Experiment
from ui.common import link, show
from ui.common.tab import Tab
from ui.guide import markup


def card(tab: Tab, name: str, claim: Claim) -> None:
    slot = f"claim_{name}"
    job = tab.jobs.get(slot)
    was_running = job is not None and job.live

    def start() -> None:
        last_result = job.results if job else None  # stays on screen until the next has come
        tab.start_job("claim", {"name": name}, slot=slot, results=last_result)

    if job is None:
        label, icon = "Show me", "play_arrow"
    elif was_running:
        label, icon = "Running…", "replay"
    else:
        label, icon = "Run again", "replay"

    with st.container(border=True, key=slot):
        with st.container(horizontal=True, vertical_alignment="center"):
            markup.part("claim", claim)
            st.button(
                label,
                key=f"show_{name}",
                icon=f":material/{icon}:",
                width=120,
                disabled=was_running,
                on_click=start,
            )
        if job is None:
            return
        if was_running and not job.live:  # it ended while the button was being drawn
            st.rerun()
        markup.redraw_until_done(slot, lambda: _result(tab, name, job), job)


def _result(tab: Tab, name: str, job: Job) -> None:
    if job.error:
        show.problem(job.error)
        return
    if not job.results:
        return
    result = ClaimResult(**job.results)
    text_column, chart_column = st.columns(2, gap="medium")
    with text_column:
        markup.part("result", result)
        if result.experiments:
            _lab_buttons(tab, name, result)
    with chart_column, st.container(gap="xsmall"):
        plot = result.plot
        design = charts.evidence(plot.question, plot.scale, plot.along, len(plot.points))
        show.title(name, design.question, design.note)
        show.part("key", charts.series_colours(plot.points))
        show.chart(f"claim_{name}", design, plot.points)


def _lab_buttons(tab: Tab, name: str, result: ClaimResult) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        st.caption("Open in the Lab:", width="content")
        for label, settings in result.experiments.items():
            if st.button(label, key=f"lab_{name}_{label}"):
                link.open_in_lab(tab, Experiment(**settings))
