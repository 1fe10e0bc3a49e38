"""The table of runs, in which they are found, sorted, and chosen to open, overlay or delete."""

from collections.abc import Sequence

import streamlit as st

from actlab.errors import InputError
from actlab.report import html
from actlab.run import load
from ui import browser, show
from ui.library import ORDERS, Library, keep

MOST_OVERLAID = 14
MOST_ROWS = 300
WATCH = "with actlab.watch(model, optimizer):\n    ...  # your training loop, unchanged"


def go_to(ids: Sequence[str]) -> None:
    """Open one run, overlay several, or with none show the list."""
    address = {"run": ",".join(ids[:1]), "overlay": ",".join(ids[1:])}
    st.query_params.from_dict({name: text for name, text in address.items() if text})
    st.rerun()


def ask_to_delete(library: Library, ids: Sequence[str]) -> None:
    library.deleting = list(ids)
    st.rerun()


def confirm_delete(library: Library) -> None:
    ids = list(library.deleting)

    @st.dialog("Delete for good?", on_dismiss=library.deleting.clear)
    def dialog() -> None:
        names = [own.name for own in library.listed("")[0] if own.id in ids]
        st.text("\n".join([*names, "", "Frames and weights cannot be brought back."]))
        if st.button("Delete for good", type="primary"):
            library.delete(ids)
            library.deleting.clear()
            go_to([])

    dialog()


def page(library: Library) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        search = st.text_input(
            "Search", key="search", placeholder="Search names, verdicts and settings", live=True,
            icon=":material/search:", label_visibility="collapsed", persist_state="session",
        )  # fmt: skip
        with st.popover("Import a zip", icon=":material/upload:"):
            _importer()
    browser.ticking("runs", lambda: _table(library, search), 1, lambda: True)


def _importer() -> None:
    state = st.session_state
    key = f"zip_{state.get('imports', 0)}"
    if upload := st.file_uploader("A run that was exported as a zip", type="zip", key=key):
        try:
            folder = keep(load(upload))
        except (InputError, OSError) as error:
            show.problem(error)
        else:
            state.imports = state.get("imports", 0) + 1  # a new key empties the uploader
            go_to([folder.name])


def _table(library: Library, search: str) -> None:
    action, _, subject = (browser.last_picked("runs") or "").partition(":")
    if action == "open":
        go_to([subject])
    elif action == "select":
        library.toggle(subject)
    elif action == "sort" and subject in ORDERS:
        library.sort_by(subject)
    entries, unread = library.listed(search)
    if not (entries or unread or search):
        st.subheader("No runs yet")
        st.write(
            "Choose **Export ▸ Keep in Runs** in the Lab, run `actlab train`, or watch your model:"
        )
        st.code(WATCH, language="python")
        return
    chosen = library.selected
    running = any(own.status == "running" for own in entries if own.id in chosen)
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        if st.button("Open", disabled=len(chosen) != 1):
            go_to(chosen)
        help = f"Select 2 to {MOST_OVERLAID} runs."
        if st.button("Overlay", disabled=not 2 <= len(chosen) <= MOST_OVERLAID, help=help):
            go_to(chosen)
        if st.button("Delete", icon=":material/delete:", disabled=running or not chosen):
            ask_to_delete(library, chosen)
        count = f"{len(entries):,} run{'s' * (len(entries) != 1)}"
        count += f", of which the first {MOST_ROWS} are shown" * (len(entries) > MOST_ROWS)
        st.caption(count + f". Reading {unread:,} more…" * bool(unread))
    rows = entries[:MOST_ROWS]
    browser.picked("runs", html.part("runs", list(ORDERS), library.order, rows, chosen))
