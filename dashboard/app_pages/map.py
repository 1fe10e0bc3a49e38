"""Map: a phase diagram over two settings."""

from dataclasses import asdict

import streamlit as st

from ui.common import browser, link, sidebar, studies
from ui.common.tab import Tab
from ui.map import controls, diagrams

tab: Tab = st.session_state.tab
settings_error = sidebar.take_changes(tab)

axes_bar = st.container(horizontal=True, vertical_alignment="bottom")
toolbar = st.container(horizontal=True, vertical_alignment="center")
choices = controls.choose(tab, axes_bar, toolbar)
sidebar.draw(tab, settings_error or studies.error_message(tab.jobs.get("map")), choices.varied)
link.write(tab.experiment, **asdict(choices))

with studies.stop_on_bad_input(tab, "map"):
    grid = choices.make_grid(tab)
job = tab.ensure_job("map", studies.job_arguments(grid))
with toolbar:
    controls.cancel_or_resume_button(tab, grid, job)
    controls.export_button(grid, job)

studies.show_errors(tab, job)
browser.ticking(
    "map",
    draw=lambda: diagrams.draw(tab, choices, grid, job),
    seconds=studies.REDRAW_SECONDS,
    live_state=lambda: studies.live_state(job),
)
