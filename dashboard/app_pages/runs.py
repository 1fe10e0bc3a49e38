"""Runs: those that were kept, trained on the command line, or watched in another process."""

import streamlit as st

from ui.common.tab import Tab
from ui.runs import address, deleting, listing, overlay, single
from ui.runs.library import Library

tab: Tab = st.session_state.tab
library = tab.page_state(Library)
run_ids = address.open_run_ids()

if library.ids_to_delete:
    deleting.confirmation_dialog(library)
if not run_ids:
    listing.page(library)
elif len(run_ids) == 1:
    single.page(library, run_ids[0])
else:
    overlay.page(library, run_ids[: overlay.MOST_RUNS])
