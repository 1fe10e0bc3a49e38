"""The row of scenarios: ready-made experiments, each one click away."""

from dataclasses import dataclass

import streamlit as st

from actlab.settings.scenarios import SCENARIOS
from ui.common import networks
from ui.common.tab import Tab
from ui.lab.state import Lab


@dataclass
class DrawnScenarios:
    """The buttons as they were last drawn. A click is found by comparing with this."""

    tab: Tab
    selected: str | None = None
    key: str = "scenario"


def take_choice(lab: Lab) -> None:
    """Start the scenario that was just clicked. A click on the selected one starts it again."""
    tab = lab.tab
    drawn = tab.page_state(DrawnScenarios)
    selected = st.session_state.get(drawn.key, drawn.selected)
    if selected == drawn.selected:
        return
    drawn.selected = selected
    # A click on the selected button leaves none selected.
    experiment = SCENARIOS[selected].experiment if selected else lab.experiment
    network = networks.name_of(experiment)
    if network != networks.name_of(tab.experiment):
        networks.switch(tab, network)
    tab.use(experiment)
    lab.start(experiment)


def buttons(lab: Lab) -> None:
    """Draw the buttons, and under them what to look for in the scenario that is on screen."""
    experiment = lab.experiment
    matches = (name for name, scenario in SCENARIOS.items() if scenario.experiment == experiment)
    selected = next(matches, None)
    drawn = lab.tab.page_state(DrawnScenarios)
    drawn.selected = selected
    drawn.key = lab.tab.key(f"scenario_{selected}")
    st.pills(
        "Scenario",
        SCENARIOS,
        format_func=lambda name: SCENARIOS[name].title,
        default=selected,
        key=drawn.key,
        label_visibility="collapsed",
    )
    if selected:
        st.text(SCENARIOS[selected].look_for)
    else:
        st.text(f"Your own settings: {experiment.describe()}.")
