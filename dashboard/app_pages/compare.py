"""Compare: the stress test of activations, or the values of any one setting side by side."""

import streamlit as st

from ui import settings, side_by_side, stress, varying
from ui.tab import Tab

VIEWS = {"stress": "Stress test", "side": "Side by side"}

tab: Tab = st.session_state.tab
fault = settings.take_changes(tab)
toolbar = st.container(horizontal=True, vertical_alignment="bottom")
with toolbar:
    view = varying.switch(tab, "view", "View", VIEWS)
(stress if view == "stress" else side_by_side).page(tab, toolbar, fault)
