"""The Lab's Export menu: download the run on screen, or keep it on the Runs page."""

import streamlit as st

from ui.common import exports, show
from ui.lab.state import Lab
from ui.runs import library


def menu(lab: Lab) -> None:
    with exports.popover():
        exports.run_buttons(lab.experiment.describe(), get_run=lambda: lab.run)
        clicked = st.button("Keep in Runs", width="stretch", help="Other Lab runs are thrown away.")
        if clicked and lab.run:
            try:
                library.keep(lab.run)
                st.toast("Kept. It is on the Runs page.")
            except OSError as error:
                show.problem(f"Could not save it: {error.strerror}.")
