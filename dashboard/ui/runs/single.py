"""One kept or watched run on screen."""

from collections.abc import Callable

import streamlit as st

from actlab.errors import InputError
from actlab.report import selection, tables
from actlab.run import Run
from actlab.settings.experiment import Experiment
from ui.common import browser, exports, scrubber, show
from ui.common.board import Board
from ui.common.frame import LATEST, ShownFrame
from ui.runs import address, deleting, retraining
from ui.runs.library import Library

LAYER_TABLE_SECONDS = 2.9  # between redraws


def page(library: Library, run_id: str) -> None:
    toolbar = address.toolbar_with_back_button()
    run = library.open([run_id])[run_id]
    if isinstance(run, InputError):
        deleting.unreadable_run(library, run_id, run)
        return
    frame_index = scrubber.position(run, default=LATEST, name=run_id)
    settings = tables.settings(run)

    def frame_on_screen() -> ShownFrame | None:
        return ShownFrame(run, frame_index) if run.recording.frames else None

    def live_state() -> object:
        """Read the new frames. A run that turns out to be large needs a search box."""
        refreshed = library.open([run_id])[run_id]
        if refreshed is not run or run.status != "running":
            return False
        return "running", selection.is_large(run)

    with toolbar:
        _controls(library, run, run_id)
    if isinstance(run.experiment, Experiment):
        st.text(f"{run.experiment.describe(['target'])}. It predicts {settings['Target']}.")
    layer_search = _layer_search_box(run_id) if selection.is_large(run) else ""
    board = Board(frame_on_screen, live_state, layer_search)
    board.first_screen()
    board.later_rows()
    _layer_table(run, layer_search, live_state)
    if run.fixes:
        _fixes(run)
    if settings:
        with st.container(border=True):
            show.title("settings", "How was it trained?", "")
            show.part("settings", settings)


def _controls(library: Library, run: Run, run_id: str) -> None:
    name = st.text_input(
        "Name", run.name, key=f"name_{run_id}", label_visibility="collapsed", icon=":material/edit:"
    )
    if name.strip() and name != run.name:
        run.rename(name)
    with scrubber.space():
        if run.status == "running":
            st.caption("Following it live.")
        else:
            scrubber.draw(run, LATEST, name=run_id)
    retraining.button(library.tab, run)
    with exports.popover():
        title = f"{run.created.astimezone():%Y%m%d %H%M%S} {run.name}"
        exports.run_buttons(title, get_run=lambda: run)
    deleting.button(library, [run_id], disabled=run.status == "running")


def _layer_search_box(run_id: str) -> str:
    return st.text_input(
        "Layers",
        key=f"layers_{run_id}",
        placeholder="Search layers by name or activation",
        live=True,
        icon=":material/search:",
        label_visibility="collapsed",
    )


def _layer_table(run: Run, layer_search: str, live_state: Callable[[], object]) -> None:
    def draw() -> None:
        show.part("table", tables.layer_table(run, layer_search))

    with st.container(border=True):
        show.title("layers", "What is in each layer?", "In the last frame.")
        browser.ticking("layers", draw, LAYER_TABLE_SECONDS, live_state)


def _fixes(run: Run) -> None:
    with st.container(border=True):
        show.title("fixes", "Which fix works?", tables.conclusion(run.fixes))
        show.part("table", tables.fix_table(run.fixes))
        code = tables.best_code(run.fixes)
        if code:
            st.code(code, language="python", wrap_lines=True)
