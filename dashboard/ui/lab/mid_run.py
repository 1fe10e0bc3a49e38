"""The controls that change a run while it trains: a new learning rate, and reviving dead units."""

from dataclasses import dataclass

import streamlit as st

from actlab.errors import InputError
from actlab.settings import labels
from actlab.settings.experiment import SETTINGS
from ui.common import show
from ui.common.tab import Tab
from ui.lab.state import Lab

COMMON_HELP = (
    "It is marked on the charts and kept in the link. After the end, the run is made longer."
)


@dataclass
class DrawnRateSlider:
    """The learning rate slider as it was last drawn. A move is found by comparing with this."""

    tab: Tab
    value: float | None = None
    edition: int = 0  # goes up when the slider has to be given another value; see `Tab.key`

    @property
    def key(self) -> str:
        return f"mid_rate_{self.edition}"


def take_changes(lab: Lab) -> None:
    """Pass on to the run whatever the user has just done with these controls."""
    slider = lab.tab.page_state(DrawnRateSlider)
    learning_rate = st.session_state.get(slider.key, slider.value)
    try:
        if learning_rate != slider.value:
            slider.value = learning_rate
            lab.intervene(lr=learning_rate)
        if st.session_state.get("revive"):
            lab.intervene(revive=True, revive_every=_revive_every(lab))
    except InputError as error:
        show.problem(error)


def _revive_every(lab: Lab) -> int | None:
    """Return the steps between revivals. An empty box ends an earlier repetition, which 0 does."""
    steps = st.session_state.get("revive_every")
    if steps:
        return steps
    was_repeating = any(event.revive_every for event in lab.experiment.events)
    return 0 if was_repeating else None


def controls(lab: Lab) -> None:
    """Draw the controls at the foot of the sidebar."""
    with st.sidebar.container(border=True, gap="xsmall"):
        _rate_slider(lab)
        with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall", wrap=False):
            st.button(
                "Revive dead units",
                key="revive",
                help=f"Draws fresh weights for dead, stuck and dormant units (ReDo). {COMMON_HELP}",
            )
            st.number_input(
                "Repeat every N steps",
                min_value=1,
                max_value=1_000_000,
                value=None,
                placeholder="every N steps",
                key="revive_every",
                label_visibility="collapsed",
            )


def _rate_slider(lab: Lab) -> None:
    slider = lab.tab.page_state(DrawnRateSlider)
    learning_rate = lab.learning_rate
    if learning_rate != slider.value:
        slider.value = learning_rate
        slider.edition += 1
    st.select_slider(
        "Change the rate in mid-run",
        options=sorted({*SETTINGS["lr"].stops, learning_rate}),
        value=learning_rate,
        format_func=labels.show,
        key=slider.key,
        help=f"Takes effect at the step on screen, without starting again. {COMMON_HELP}",
    )
