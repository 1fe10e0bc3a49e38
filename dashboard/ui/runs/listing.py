"""The table of runs, in which they are found, sorted, and chosen to open, overlay or delete."""

import streamlit as st

from actlab.errors import InputError
from actlab.report import html
from actlab.run import load
from ui.common import browser, show
from ui.runs import address, deleting, overlay
from ui.runs.entries import SORT_KEYS, RunEntry
from ui.runs.library import Library, keep

MOST_ROWS = 300
REDRAW_SECONDS = 1  # for as long as the list is open, since any process may add a run
WATCH_EXAMPLE = "with actlab.watch(model, optimizer):\n    ...  # your training loop, unchanged"


def page(library: Library) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        search = st.text_input(
            "Search",
            key="search",
            placeholder="Search names, verdicts and settings",
            live=True,
            icon=":material/search:",
            label_visibility="collapsed",
            persist_state="session",
        )
        with st.popover("Import a zip", icon=":material/upload:"):
            _zip_uploader()
    browser.ticking("runs", lambda: _list(library, search), REDRAW_SECONDS, live_state=lambda: True)


def _zip_uploader() -> None:
    """Keep an uploaded run, and open it."""
    imports = st.session_state.get("imports", 0)
    upload = st.file_uploader("A run that was exported as a zip", type="zip", key=f"zip_{imports}")
    if not upload:
        return
    try:
        folder = keep(load(upload))
    except (InputError, OSError) as error:
        show.problem(error)
        return
    st.session_state.imports = imports + 1  # a new key empties the uploader
    address.go_to([folder.name])


def _list(library: Library, search: str) -> None:
    _take_click(library)
    entries, unread_count = library.search(search)
    if not (entries or unread_count or search):
        _how_to_get_runs()
        return
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        _selection_buttons(library, entries)
        st.caption(_count_text(len(entries), unread_count))
    table = html.part(
        "runs", list(SORT_KEYS), library.order, entries[:MOST_ROWS], library.selected_ids
    )
    browser.clickable_html("runs", table)


def _take_click(library: Library) -> None:
    """Act on a click in the table, which is "open:ID", "select:ID" or "sort:HEADING"."""
    clicked = browser.just_clicked("runs") or ""
    action, _, subject = clicked.partition(":")
    if action == "open":
        address.go_to([subject])
    elif action == "select":
        library.toggle_selected(subject)
    elif action == "sort" and subject in SORT_KEYS:
        library.sort_by(subject)


def _how_to_get_runs() -> None:
    st.subheader("No runs yet")
    st.write(
        "Choose **Export ▸ Keep in Runs** in the Lab, run `actlab train`, or watch your model:"
    )
    st.code(WATCH_EXAMPLE, language="python")


def _selection_buttons(library: Library, entries: list[RunEntry]) -> None:
    run_ids = library.selected_ids
    if st.button("Open", disabled=len(run_ids) != 1):
        address.go_to(run_ids)
    can_overlay = 2 <= len(run_ids) <= overlay.MOST_RUNS
    tooltip = f"Select 2 to {overlay.MOST_RUNS} runs."
    if st.button("Overlay", disabled=not can_overlay, help=tooltip):
        address.go_to(run_ids)
    any_running = any(entry.status == "running" for entry in entries if entry.id in run_ids)
    deleting.button(library, run_ids, disabled=any_running or not run_ids)


def _count_text(count: int, unread_count: int) -> str:
    text = "1 run" if count == 1 else f"{count:,} runs"
    if count > MOST_ROWS:
        text += f", of which the first {MOST_ROWS} are shown"
    if unread_count:
        text += f". Reading {unread_count:,} more…"
    return text
