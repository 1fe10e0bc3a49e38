"""A kept run on screen, or several laid over each other."""

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from actlab.errors import InputError
from actlab.report import scorecard, selection, tables
from actlab.run import Run
from actlab.settings.experiment import Experiment
from ui import board, browser, exports, networks, show, uploads
from ui.library import Library, folder_of
from ui.link import open_in_lab
from ui.run_list import ask_to_delete, go_to

OVERLAID = (
    (("sparsity", "stuck", "pre_grad_rms"), True),
    (("loss", "stuck", "val_score"), False),
)


def single(library: Library, run_id: str) -> None:
    toolbar = _toolbar()
    run = library.runs([run_id])[run_id]
    if isinstance(run, InputError):
        _unreadable(library, run_id, run)
        return
    index = board.scrubbed(run, -1, run_id)

    def live() -> object:
        going = library.runs([run_id])[run_id] is run and run.status == "running"
        return going and [selection.is_large(run)]

    with toolbar:
        _controls(library, run, run_id)
    shown = tables.settings(run)
    if isinstance(run.experiment, Experiment):
        st.text(f"{run.experiment.describe(['target'])}. It predicts {shown['Target']}.")
    search = ""
    if selection.is_large(run):
        search = st.text_input(
            "Layers", key=f"layers_{run_id}", placeholder="Search layers by name or activation",
            live=True, icon=":material/search:", label_visibility="collapsed",
        )  # fmt: skip
    drawn = board.Board(lambda: (run, index) if run.recording.frames else None, live, search)
    drawn.first_screen()
    drawn.the_rest()
    with st.container(border=True):
        show.part("title", "layers", "What is in each layer?", "In the last frame.")
        browser.ticking("layers", lambda: show.part("table", tables.layers(run, search)), 2.9, live)
    if run.fixes:
        with st.container(border=True):
            show.part("title", "fixes", "Which fix works?", tables.conclusion(run.fixes))
            show.part("table", tables.fixes(run.fixes))
            if code := tables.best_code(run.fixes):
                st.code(code, language="python", wrap_lines=True)
    if shown:
        with st.container(border=True):
            show.part("title", "settings", "How was it trained?", "")
            show.part("settings", shown)


def overlay(library: Library, ids: list[str]) -> None:
    _toolbar()
    found = library.runs(ids)
    for run_id, error in found.items():
        if isinstance(error, InputError):
            _unreadable(library, run_id, error)
    runs = {run_id: run for run_id, run in found.items() if isinstance(run, Run)}
    groups = {label: [run] for label, run in zip(_labels(runs), runs.values(), strict=True)}

    def live() -> bool:
        now = library.runs(runs).values()
        return any(isinstance(run, Run) and run.status == "running" for run in now)

    def draw() -> None:
        compared = scorecard.compared(groups)
        show.part("key", compared.key())
        for measures, by_layer in OVERLAID:
            show.row(compared.charts(measures, by_layer=by_layer), compared)
        show.part("table", scorecard.scorecard(groups))

    browser.ticking("overlay", draw, 0.5, live)


def _labels(runs: dict[str, Run]) -> list[str]:
    """Their names, with the end of its id on each that has a namesake."""
    names = [run.name for run in runs.values()]
    return [run.name + f" · {own[-4:]}" * (names.count(run.name) > 1) for own, run in runs.items()]


def _toolbar() -> DeltaGenerator:
    toolbar = st.container(horizontal=True, vertical_alignment="center", gap="xsmall")
    if toolbar.button("All runs", icon=":material/arrow_back:"):
        go_to([])
    return toolbar


def _unreadable(library: Library, run_id: str, error: InputError) -> None:
    show.problem(error)
    if folder_of(run_id) and st.button("Delete the unreadable run", key=f"delete_{run_id}"):
        ask_to_delete(library, [run_id])


def _controls(library: Library, run: Run, run_id: str) -> None:
    name = st.text_input(
        "Name", run.name, key=f"name_{run_id}", label_visibility="collapsed", icon=":material/edit:"
    )
    if name.strip() and name != run.name:
        run.rename(name)
    with st.container(height=54, border=False, vertical_alignment="center"):
        if run.status == "running":
            st.caption("Following it live.")
        else:
            board.scrubber(run, -1, run_id)
    if isinstance(own := run.experiment, Experiment):
        if experiment := uploads.open_button(run, own):
            open_in_lab(library.tab, experiment)
    elif own and own.network in networks.offered(library.tab) and st.button("Open in the Lab"):
        open_in_lab(library.tab, own)
    with st.popover("Export", icon=":material/download:"):
        exports.buttons(f"{run.created.astimezone():%Y%m%d %H%M%S} {run.name}", lambda: run)
    if st.button("Delete", icon=":material/delete:", disabled=run.status == "running"):
        ask_to_delete(library, [run_id])
