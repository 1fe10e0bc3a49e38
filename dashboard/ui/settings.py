"""The sidebar's controls: one for each setting of the experiment."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import streamlit as st

from actlab import activations
from actlab.data import BUILT_IN
from actlab.errors import InputError
from actlab.experiment import Experiment, choices, parse_setting
from actlab.initialisers import INITIALISERS
from actlab.studies.axes import show as show_value
from ui import show, uploads
from ui.tab import AS_TEXT, Tab

RATES = [float(f"{digit}e{power}") for power in range(-6, 1) for digit in (1, 3)] + [10.0]
STOPS = {
    "init_scale": [0, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 4, 6, 10, 15, 30, 100],
    "bias": [-5, -4, -3, -2, -1.5, -1, -0.5, -0.2, 0, 0.1, 0.2, 0.5, 1, 2, 3, 5],
    "lr": RATES,
}
IN_VIEW = ("activation", "init", "init_scale", "bias", "lr", "dataset")
MORE = {
    "Network": ("depth", "width", "norm", "dropout", "leak", "residual"),
    "Training": ("optimizer", "steps", "batch_size", "warmup", "clip", "weight_decay"),
    "Task": ("output", "loss", "seed", "device", "normalize"),
}
HELP = {
    "activation": "What each unit applies to its sum. Pick one, or type a formula of x, such as "
    "`x * sigmoid(1.702 * x)`, or names with commas, one per layer.",
    "dataset": "  \n".join(f"**{name}**: {data.description}" for name, data in BUILT_IN.items()),
}
CONTROLLED = (*IN_VIEW, *(name for names in MORE.values() for name in names))


def take_changes(tab: Tab) -> None:
    """Bring the tab's experiment up to date with its controls."""
    # Comparing with what was last shown, and not a callback, so that no rerun can miss a change.
    held = {
        name: st.session_state.get(tab.key(f"set_{name}"), tab.shown[name]) for name in CONTROLLED
    }
    refused = tab.refused_link
    if changes := {name: value for name, value in held.items() if value != tab.shown[name]}:
        try:
            tab.experiment, tab.shown = _changed(tab.experiment, changes), held
            refused = tab.refused_link = None
            if tab.experiment.depth != held["depth"]:  # a list of widths or activations set it
                tab.use(tab.experiment)
        except InputError as error:
            refused = f"Not applied. {error}"
    if refused:
        show.problem(refused)
    else:
        st.empty()  # keeps everything below in its place


def sidebar(tab: Tab, varied: Collection[str] = ()) -> None:
    """Settings that the page varies itself are greyed out."""
    with st.sidebar:
        for name in IN_VIEW:
            _control(tab, name, name in varied)
        with st.container(horizontal=True, gap="xsmall"):
            with st.popover("More settings", width="stretch"):
                columns = st.container(width=560).columns(len(MORE))
                for column, (heading, names) in zip(columns, MORE.items(), strict=True):
                    with column:
                        st.caption(heading)
                        for name in names:
                            _control(tab, name, name in varied)
            uploads.button(tab)


def _changed(experiment: Experiment, changes: dict[str, Any]) -> Experiment:
    """Changes made in mid-run belong to the run that they were made in."""
    parsed = {n: parse_setting(n, v or "") if n in AS_TEXT else v for n, v in changes.items()}
    if "dataset" in changes:
        parsed |= {"target": None, "task": "auto"}
        uploads.check_allowed(changes["dataset"])
    return experiment.replace(**parsed, events=())


def _control(tab: Tab, name: str, disabled: bool) -> None:
    field, value = Experiment.model_fields[name], tab.shown[name]
    title, help = field.title or name, HELP.get(name, field.description)
    common: dict[str, Any] = {"key": tab.key(f"set_{name}"), "help": help, "disabled": disabled}
    if name in STOPS:
        st.select_slider(
            title, sorted({*map(float, STOPS[name]), value}), value, show_value, **common
        )
    elif named := BUILT_IN if name == "dataset" else choices(name):
        options = list(dict.fromkeys([*named, value]))
        common["accept_new_options"] = name == "activation"
        st.selectbox(title, options, options.index(value), partial(label, name), **common)
    elif name in AS_TEXT:
        st.text_input(title, value, **common)
    elif isinstance(value, bool):
        st.toggle(title, value, **common)
    elif isinstance(value, int):
        st.number_input(title, value=value, step=100 if name == "steps" else 1, **common)
    else:
        step = 0.1 if name in ("dropout", "clip") else 0.01
        st.number_input(title, value=value, step=step, format="%g", **common)


def label(name: str, value: Any) -> str:
    """A setting's value as the pages show it."""
    if name == "activation" and isinstance(value, str):
        return activations.label(value)
    if name == "init" and value in INITIALISERS:
        return INITIALISERS[value].label
    return Path(value).name if name == "dataset" else show_value(value)
