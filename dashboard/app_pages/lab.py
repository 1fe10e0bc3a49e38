"""The Lab: one network, training live."""

import streamlit as st

from actlab.run import Run
from actlab.settings.scenarios import SCENARIOS
from ui import exports, fixes, library, link, networks, playback, settings, show
from ui.board import Board
from ui.lab import Lab
from ui.tab import Tab

tab: Tab = st.session_state.tab
lab = tab.part(Lab)


def on_screen() -> tuple[Run, int] | None:
    lab.poll()
    link.write(lab.experiment, run=lab.name)
    return (lab.run, lab.index if lab.current else -1) if lab.run else None


name, key = lab.scenario
if (chosen := st.session_state.get(key, name)) != name:
    lab.scenario = chosen, key
    wanted = SCENARIOS[chosen].experiment if chosen else lab.experiment
    if networks.name_of(wanted) != networks.name_of(tab.experiment):
        networks.switch(tab, networks.name_of(wanted))
    tab.use(wanted)
    lab.start(tab.experiment)  # pressing the one in hand starts it again
fault = settings.take_changes(tab)
lab.follow(tab.extras.pop("run", None))
with st.container():
    playback.take_changes(lab)
    if lab.job and lab.job.error:
        fault = fault or lab.job.error
        stale = " The charts show the previous run." if lab.run and not lab.current else ""
        show.problem(lab.job.error + stale)

board = Board(on_screen, lambda: lab.moving() and (lab.experiment, lab.rate, lab.playing))
name = next((name for name, own in SCENARIOS.items() if own.experiment == lab.experiment), None)
key = tab.key(f"scenario_{name}")
lab.scenario = name, key
st.pills(
    "Scenario",
    SCENARIOS,
    format_func=lambda name: SCENARIOS[name].title,
    default=name,
    key=key,
    label_visibility="collapsed",
)
st.text(SCENARIOS[name].look_for if name else f"Your own settings: {lab.experiment.describe()}.")

with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
    playback.player(lab)
    fixes.button(lab)
    with st.popover("Export", icon=":material/download:"):
        exports.buttons(lab.experiment.describe(), lambda: lab.run)
        keep = st.button("Keep in Runs", width="stretch", help="Other Lab runs are thrown away.")
        if keep and lab.run:
            try:
                library.keep(lab.run)
                st.toast("Kept. It is on the Runs page.")
            except OSError as error:
                show.problem(f"Could not save it: {error.strerror}.")

board.first_screen(lambda: fixes.panel(lab))
settings.sidebar(tab, fault)
playback.mid_run(lab)
board.the_rest()
