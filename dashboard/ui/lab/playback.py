"""The Lab's controls over time: play, step, speed and the replay slider."""

import streamlit as st

from actlab.run import Run
from ui.common import scrubber
from ui.lab.state import Lab

SPEEDS = {"¼×": 0.25, "1×": 1.0, "4×": 4.0, "Max": 0.0}  # as for `Lab.speed`
USUAL_SPEED = "1×"
PLAY_BUTTON_PIXELS = 98  # fixed, so that its neighbours stay put when its label changes


def take_changes(lab: Lab) -> None:
    """Show the frame at which the replay slider stands."""
    run = _run_to_scrub(lab)
    if run:
        lab.frame_index = scrubber.position(run, lab.frame_index, _scrubber_name(lab))


def controls(lab: Lab) -> None:
    _play_button(lab)
    _step_button(lab)
    _speed_switch(lab)
    with scrubber.space(key="timeline"):
        run = _run_to_scrub(lab)
        if run:
            scrubber.draw(run, lab.frame_index, _scrubber_name(lab))
        elif lab.playing:
            st.caption("Pause to replay any step.")


def _play_button(lab: Lab) -> None:
    if lab.playing:
        label, icon, action = "Pause", "pause", lab.pause
    elif lab.at_end:
        label, icon, action = "Replay", "replay", lab.play
    else:
        label, icon, action = "Play", "play_arrow", lab.play
    st.button(label, icon=f":material/{icon}:", width=PLAY_BUTTON_PIXELS, on_click=action)


def _step_button(lab: Lab) -> None:
    st.button(
        "Step",
        icon=":material/skip_next:",
        help="The run has ended. More settings has its steps." if lab.at_end else "One update.",
        on_click=lab.single_step,
        disabled=lab.at_end,
    )


def _speed_switch(lab: Lab) -> None:
    label = st.segmented_control(
        "Speed",
        SPEEDS,
        default=USUAL_SPEED,
        required=True,
        key="speed",
        label_visibility="collapsed",
        persist_state="session",
    )
    lab.set_speed(SPEEDS[label or USUAL_SPEED])


def _run_to_scrub(lab: Lab) -> Run | None:
    """Return the newest run while it stands still. Only then is there a replay slider."""
    return None if lab.needs_redraws() else lab.newest_run


def _scrubber_name(lab: Lab) -> str:
    return f"{lab.run_id}_{lab.scrubber_edition}"
