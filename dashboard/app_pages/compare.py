"""Compare: the stress test of activations, or the values of any one setting side by side."""

import streamlit as st

from ui.common import sidebar, varying
from ui.common.tab import Tab
from ui.compare import side_by_side, stress

VIEWS = {"stress": "Stress test", "side": "Side by side"}

tab: Tab = st.session_state.tab
settings_error = sidebar.take_changes(tab)

toolbar = st.container(horizontal=True, vertical_alignment="bottom")
with toolbar:
    view = varying.switch(tab, "view", "View", VIEWS)
if view == "stress":
    stress.page(tab, toolbar, settings_error)
else:
    side_by_side.page(tab, toolbar, settings_error)
