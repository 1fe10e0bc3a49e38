"""The sidebar's controls: one for each setting of the experiment."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import streamlit as st

from actlab import activations
from actlab.data import BUILT_IN
from actlab.errors import InputError
from actlab.experiment import Experiment, choices, parse_setting
from actlab.initialisers import INITIALISERS
from actlab.studies.axes import show as show_value
from ui import link, show, uploads
from ui.tab import Tab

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
AS_TEXT = ("activation", "width", "device")
CONTROLLED = (*IN_VIEW, *(name for names in MORE.values() for name in names))


def open_page(tab: Tab) -> dict[str, str]:
    """Bring the tab's experiment up to date with its link and its controls. Returns the extras of
    a link that has just been opened."""
    show.styles()
    extras = link.read(tab)
    held = {
        name: st.session_state[_key(name)] for name in tab.shown if _key(name) in st.session_state
    }
    # Comparing with what was last shown, and not a callback, so that no rerun can miss a change.
    changes = {name: value for name, value in held.items() if value != tab.shown[name]}
    refused = None
    if changes:
        try:
            tab.experiment = _changed(tab.experiment, changes)
            tab.refused_link = None
        except InputError as error:
            refused = f"Not applied. {error}"
    wanted = _values(tab.experiment)
    for name, value in wanted.items():
        if not (refused and name in changes) and (name not in held or held[name] != value):
            st.session_state[_key(name)] = value
    tab.shown = wanted
    if refused := refused or tab.refused_link:
        show.problem(refused)
    else:
        st.empty()  # keeps everything below in its place
    return extras


def use(tab: Tab, experiment: Experiment) -> None:
    """Put another experiment on the controls."""
    tab.experiment, tab.shown = experiment, {}
    tab.refused_link = None


def sidebar(tab: Tab, varied: Collection[str] = ()) -> None:
    """Settings that the page varies itself are greyed out."""
    with st.sidebar:
        for name in IN_VIEW:
            _control(name, name in varied)
        with st.container(horizontal=True, gap="xsmall"):
            with st.popover("More settings", width="stretch"):
                columns = st.container(width=560).columns(len(MORE))
                for column, (heading, names) in zip(columns, MORE.items(), strict=True):
                    with column:
                        st.caption(heading)
                        for name in names:
                            _control(name, name in varied)
            uploads.button(tab, lambda experiment: use(tab, experiment))


def _key(name: str) -> str:
    return f"set_{name}"


def _values(experiment: Experiment) -> dict[str, Any]:
    text = experiment.to_text()
    return {n: text[n] if n in AS_TEXT else getattr(experiment, n) for n in CONTROLLED}


def _changed(experiment: Experiment, changes: dict[str, Any]) -> Experiment:
    """Changes made in mid-run belong to the run that they were made in."""
    parsed = {n: parse_setting(n, v or "") if n in AS_TEXT else v for n, v in changes.items()}
    if "dataset" in changes:
        parsed |= {"target": None, "task": "auto"}
        uploads.check_allowed(changes["dataset"])
    return experiment.replace(**parsed, events=())


def _control(name: str, disabled: bool) -> None:
    field, value = Experiment.model_fields[name], st.session_state[_key(name)]
    title = field.title or name
    common: dict[str, Any] = {"key": _key(name), "help": field.description, "disabled": disabled}
    if name in STOPS:
        stops = sorted({*map(float, STOPS[name]), value})
        st.select_slider(title, stops, format_func=show_value, **common)
    elif name == "activation":
        common["help"] = "What each unit applies to its sum. Pick one, or type a formula of x, such as `x * sigmoid(1.702 * x)`, or names with commas, one per layer."  # fmt: skip
        options = dict.fromkeys([*choices(name), value])
        st.selectbox(
            title, options, format_func=activations.label, accept_new_options=True, **common
        )
    elif name == "init":
        st.selectbox(title, choices(name), format_func=lambda n: INITIALISERS[n].label, **common)
    elif name == "dataset":
        common["help"] = "  \n".join(f"**{n}**: {data.description}" for n, data in BUILT_IN.items())
        options = dict.fromkeys([*BUILT_IN, value])
        st.selectbox(title, options, format_func=lambda n: Path(n).name, **common)
    elif choices(name):
        st.selectbox(title, choices(name), **common)
    elif name in AS_TEXT:
        st.text_input(title, **common)
    elif isinstance(field.default, bool):
        st.toggle(title, **common)
    elif isinstance(field.default, int):
        st.number_input(title, step=100 if name == "steps" else 1, **common)
    else:
        st.number_input(
            title, step=0.1 if name in ("dropout", "clip") else 0.01, format="%g", **common
        )
