"""Controls for a setting that a page varies, shared by Compare and Map."""

from collections.abc import Collection, Mapping
from typing import Any

import streamlit as st

from actlab import activations
from actlab.experiment import Experiment
from actlab.initialisers import INITIALISERS
from actlab.studies import axes
from ui import show

SETTINGS = [name for name in Experiment.model_fields if name in axes.RANGES | axes.NAMED]
FAIR_HELP = "He for rectifiers, Xavier for sigmoid and tanh, LeCun for SELU and linear."


def title(name: str) -> str:
    return Experiment.model_fields[name].title or name


def label(name: str, value: Any) -> str:
    if name == "activation" and isinstance(value, str):
        return activations.label(value)
    return INITIALISERS[value].label if name == "init" else axes.show(value)


def restore(key: str, linked: Mapping[str, str], default: Any, allowed: Collection) -> None:
    """Give a control the value in a link that was just opened, or else its default once."""
    if key in linked:
        matches = [value for value in allowed if str(value) == linked[key]]
        if not matches:
            show.problem(f"{key}: the link's value {linked[key][:40]!r} is not one of the choices.")
        st.session_state[key] = next(iter(matches), default)
    st.session_state.setdefault(key, default)


def setting(key: str, heading: str, linked: Mapping[str, str], default: str) -> str:
    restore(key, linked, default, SETTINGS)
    return st.selectbox(
        heading, SETTINGS, format_func=title, key=key, width=150, persist_state="session"
    )


def values(key: str, name: str, linked: Mapping[str, str], default: str) -> str:
    """The text of a setting's values. Each setting remembers its own."""
    own = f"{key}_{name}"
    st.session_state[own] = linked.get(key) or st.session_state.get(own) or default
    return st.text_input(
        "Values",
        key=own,
        persist_state="session",
        help="Values with commas between them, or a range: `0.001..1/8` is 8 values from 0.001 to 1.",
    )


def fair(linked: Mapping[str, str], *, disabled: bool) -> bool:
    restore("fair", linked, False, (True, False))
    chosen = st.toggle(
        "Own initialisation", key="fair", disabled=disabled, persist_state="session",
        help=f"For a fair fight, each activation starts as it should: {FAIR_HELP}",
    )  # fmt: skip
    return chosen and not disabled
