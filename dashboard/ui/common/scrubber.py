"""The slider that replays the frames of a run."""

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from actlab.run import Run
from ui.common.frame import LATEST

HEIGHT_PIXELS = 54  # of a slider with its value above it


def space(key: str | None = None) -> DeltaGenerator:
    """Reserve a slider's room in a toolbar, so that nothing jumps when the slider comes or goes."""
    return st.container(height=HEIGHT_PIXELS, border=False, vertical_alignment="center", key=key)


def draw(run: Run, frame_index: int, name: str) -> None:
    """Draw the slider. It starts at `frame_index` whenever `name` is new."""
    steps = run.recording.steps.tolist()
    if len(steps) > 1:
        st.select_slider(
            "Replay a step",
            options=steps,
            value=steps[frame_index],
            key=_key(run, name),
            label_visibility="collapsed",
        )


def position(run: Run, default: int, name: str) -> int:
    """Return the index of the frame at which the slider stands, even before it is drawn."""
    step = st.session_state.get(_key(run, name))
    if step is None:
        return default
    steps = run.recording.steps.tolist()
    return LATEST if step == steps[-1] else steps.index(step)


def _key(run: Run, name: str) -> str:
    return f"scrubber_{name}_{len(run.recording.frames)}"
