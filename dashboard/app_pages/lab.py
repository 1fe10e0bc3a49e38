"""The Lab: one network, training live."""

import streamlit as st

from ui.common import link, show, sidebar
from ui.common.board import Board
from ui.common.frame import LATEST, ShownFrame
from ui.common.tab import Tab
from ui.lab import export, fixes, mid_run, playback, scenarios
from ui.lab.state import Lab

tab: Tab = st.session_state.tab
lab = tab.page_state(Lab)


def frame_on_screen() -> ShownFrame | None:
    """Read the new frames, and keep the address up to date with changes made in mid-run."""
    lab.poll()
    link.write(lab.experiment, run=lab.run_id)
    if lab.run is None:
        return None
    return ShownFrame(lab.run, lab.frame_index if lab.shows_newest_run else LATEST)


def live_state() -> object:
    """While frames may come, return what the controls around the charts were drawn for."""
    if not lab.needs_redraws():
        return False
    return lab.experiment, lab.learning_rate, lab.playing


def show_job_error() -> None:
    if lab.error is None:
        return
    if lab.run and not lab.shows_newest_run:
        show.problem(f"{lab.error} The charts show the previous run.")
    else:
        show.problem(lab.error)


# Act on whatever the user has just done, before any control is drawn.
scenarios.take_choice(lab)
settings_error = sidebar.take_changes(tab)
lab.follow_controls(linked_run_id=tab.choices.pop("run", ""))
with st.container():
    playback.take_changes(lab)
    mid_run.take_changes(lab)
    show_job_error()

# The screen, from the top.
board = Board(frame_on_screen, live_state)
scenarios.buttons(lab)
with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
    playback.controls(lab)
    fixes.button(lab)
    export.menu(lab)
board.first_screen(under_verdict=lambda: fixes.panel(lab))
sidebar.draw(tab, settings_error or lab.error)
mid_run.controls(lab)
board.later_rows()
