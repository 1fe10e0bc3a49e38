"""The Lab's controls over time: play, step, speed, replay, and changes in mid-run."""

import streamlit as st

from actlab.errors import InputError
from actlab.settings.experiment import SETTINGS
from actlab.settings.labels import show as show_value
from ui import board, show
from ui.lab import Lab

SPEEDS = {"¼×": 0.25, "1×": 1.0, "4×": 4.0, "Max": 0.0}
MID_RUN = "It is marked on the charts and kept in the link. After the end, the run is made longer."


def player(lab: Lab) -> None:
    label, icon = ("Replay", "replay") if lab.at_end else ("Play", "play_arrow")
    label, icon = ("Pause", "pause") if lab.playing else (label, icon)
    st.button(
        label, icon=f":material/{icon}:", width=98, on_click=lab.play, args=(not lab.playing,)
    )
    help = "The run has ended. More settings has its steps." if lab.at_end else "One update."
    st.button(
        "Step",
        icon=":material/skip_next:",
        help=help,
        on_click=lab.single_step,
        disabled=lab.at_end,
    )
    speed = st.segmented_control(
        "Speed", SPEEDS, default="1×", required=True, key="speed", label_visibility="collapsed",
        persist_state="session",
    )  # fmt: skip
    lab.set_speed(SPEEDS[speed or "1×"])
    with st.container(height=54, border=False, vertical_alignment="center", key="timeline"):
        if lab.run and lab.current and not lab.moving():
            board.scrubber(lab.run, lab.index, _scrubber_key(lab))
        elif lab.playing:
            st.caption("Pause to replay any step.")


def take_changes(lab: Lab) -> None:
    """Act on the replay slider and the mid-run controls, before anything is drawn."""
    state, (drawn, edition) = st.session_state, lab.rate_control
    if lab.run and lab.current and not lab.moving():
        lab.index = board.scrubbed(lab.run, lab.index, _scrubber_key(lab))
    try:
        if (rate := state.get(_rate_key(lab), drawn)) != drawn:
            lab.rate_control = rate, edition
            lab.intervene(lr=rate)
        if state.get("revive"):
            every = state.get("revive_every") or 0
            repeating = any(event.revive_every for event in lab.experiment.events)
            lab.intervene(revive=True, revive_every=every if every or repeating else None)
    except InputError as error:
        show.problem(error)


def _rate_key(lab: Lab) -> str:
    return f"mid_rate_{lab.rate_control[1]}"


def _scrubber_key(lab: Lab) -> str:
    return f"{lab.name}_{lab.jumps}"


def mid_run(lab: Lab) -> None:
    drawn, edition = lab.rate_control
    lab.rate_control = (rate := lab.rate), edition + (rate != drawn)
    with st.sidebar.container(border=True, gap="xsmall"):
        st.select_slider(
            "Change the rate in mid-run",
            sorted({*SETTINGS["lr"].stops, rate}),
            rate,
            format_func=show_value,
            key=_rate_key(lab),
            help=f"Takes effect at the step on screen, without starting again. {MID_RUN}",
        )
        with st.container(horizontal=True, vertical_alignment="bottom", gap="xsmall", wrap=False):
            st.button(
                "Revive dead units",
                key="revive",
                help=f"Draws fresh weights for dead, stuck and dormant units (ReDo). {MID_RUN}",
            )
            st.number_input(
                "Repeat every N steps", 1, 1_000_000, None, placeholder="every N steps",
                key="revive_every", label_visibility="collapsed",
            )  # fmt: skip
