"""The address says which runs are open, so that Back, a reload and a link all work.

`?run=A` opens one run, and `?run=A&overlay=B,C` lays several over each other.
"""

from collections.abc import Sequence

import streamlit as st
from streamlit.delta_generator import DeltaGenerator


def open_run_ids() -> list[str]:
    if "run" not in st.query_params:
        return []
    overlaid = [run_id for run_id in st.query_params.get("overlay", "").split(",") if run_id]
    return list(dict.fromkeys([st.query_params["run"], *overlaid]))


def go_to(run_ids: Sequence[str]) -> None:
    """Open one run, overlay several, or with none show the list. This ends the rerun."""
    address = {}
    if run_ids:
        address["run"] = run_ids[0]
    if len(run_ids) > 1:
        address["overlay"] = ",".join(run_ids[1:])
    st.query_params.from_dict(address)
    st.rerun()


def toolbar_with_back_button() -> DeltaGenerator:
    """Draw the toolbar of an open run, which starts with the way back to the list."""
    toolbar = st.container(horizontal=True, vertical_alignment="center", gap="xsmall")
    if toolbar.button("All runs", icon=":material/arrow_back:"):
        go_to([])
    return toolbar
