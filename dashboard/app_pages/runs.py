"""Runs: those that were kept, trained on the command line, or watched in another process.

The address says which are open, so Back, a reload and a link all work.
"""

import streamlit as st

from ui import run_list, run_view
from ui.library import Library
from ui.tab import Tab

tab: Tab = st.session_state.tab
library = tab.part(Library)
overlaid = filter(None, st.query_params.get("overlay", "").split(","))
wanted = (
    list(dict.fromkeys([st.query_params["run"], *overlaid])) if "run" in st.query_params else []
)

if library.deleting:
    run_list.confirm_delete(library)
if not wanted:
    run_list.page(library)
elif len(wanted) == 1:
    run_view.single(library, wanted[0])
else:
    run_view.overlay(library, wanted[: run_list.MOST_OVERLAID])
