"""The sidebar's controls: one for each setting of the experiment."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import streamlit as st

from actlab import data
from actlab.errors import InputError
from actlab.settings import grid, labels
from actlab.settings.experiment import SETTINGS, Experiment, parse_setting
from ui import own_data, show, uploads
from ui.tab import Tab

IN_VIEW = ("activation", "init", "init_scale", "bias", "lr", "dataset")  # the rest are in a popover
GROUPS = ("Network", "Training", "Task")


def take_changes(tab: Tab) -> str | None:
    """Bring the tab's experiment up to date with its controls. Returns why that is refused."""
    # Comparing, and not a callback, so that no rerun can miss a change.
    own_data.remember(tab)
    shown = _on_controls(tab.experiment)
    held = {name: st.session_state.get(tab.key(f"set_{name}"), shown[name]) for name in shown}
    refused = tab.link_fault
    if changes := {name: value for name, value in held.items() if value != shown[name]}:
        try:
            tab.experiment = _changed(tab, changes)
            refused = tab.link_fault = None
            if _on_controls(tab.experiment) != held:  # text was tidied, or a list set the depth
                tab.use(tab.experiment)
        except InputError as error:
            refused = f"Not applied. {error}"
    if refused:
        show.problem(refused)
    else:
        st.empty()  # keeps everything below in its place
    return refused


def sidebar(tab: Tab, fault: str | None, varied: Collection[str] = ()) -> None:
    """Settings that the page varies itself are greyed out. The popover repeats a `fault`, as it
    may cover the page's own message."""
    shown = _on_controls(tab.experiment)

    def control(name: str) -> None:
        _control(name, shown[name], key=tab.key(f"set_{name}"), disabled=name in varied)

    with st.sidebar:
        for name in IN_VIEW:
            control(name)
        if tab.experiment.dataset not in data.BUILT_IN:
            _target(tab.experiment, key=tab.key("set_target"), disabled="dataset" in varied)
        with st.container(horizontal=True, gap="xsmall"):
            with st.popover("More settings", width="stretch"):
                with st.container(width=560):
                    if fault:
                        show.problem(fault)
                columns = st.container(width=560).columns(len(GROUPS))
                for column, group in zip(columns, GROUPS, strict=True):
                    with column:
                        st.caption(group)
                        for name in shown:
                            if SETTINGS[name].group == group and name not in IN_VIEW:
                                control(name)
            own_data.button(tab)


def styles() -> str:
    """Hides a control under its old key, which stays below the new one until the rerun ends."""
    controls = (
        ", ".join(f'[class*="st-key-set_{name}_{digit}"]' for digit in range(10))
        for name in (*IN_VIEW, "target")
    )
    return "".join(f":is({own}) ~ :is({own}) {{ display: none }}" for own in controls)


def _on_controls(experiment: Experiment) -> dict[str, Any]:
    text = experiment.to_text()
    return {
        name: text[name] if setting.typed else getattr(experiment, name)
        for name, setting in SETTINGS.items()
        if setting.group or name == "target"
    }


def _changed(tab: Tab, changes: dict[str, Any]) -> Experiment:
    """Changes made in mid-run belong to the run that they were made in."""
    parsed = {n: parse_setting(n, v or "") if SETTINGS[n].typed else v for n, v in changes.items()}
    if "dataset" in changes:
        parsed |= own_data.reading(tab, changes["dataset"])
        uploads.check_allowed(changes["dataset"])
    elif "target" in changes:
        parsed["task"] = "auto"
    return tab.experiment.replace(**parsed, events=())


def _target(experiment: Experiment, **common: Any) -> None:
    """With no target given, the control stands empty, and shows the one that is used."""
    with suppress(InputError):  # the run reports that
        names = data.columns(experiment.dataset)
        options = list(dict.fromkeys([*names, experiment.target or names[-1]]))
        index = options.index(experiment.target) if experiment.target else None
        st.selectbox(SETTINGS["target"].title, options, index, placeholder=names[-1], **common)


def _control(name: str, value: Any, **common: Any) -> None:
    setting = SETTINGS[name]
    title, common["help"] = setting.title, setting.tooltip or setting.help
    if setting.stops:
        stops = sorted({*map(float, setting.stops), value})
        st.select_slider(title, stops, value, labels.show, **common)
    elif isinstance(value, bool):
        st.toggle(title, value, **common)
    elif name in grid.NAMED:
        files = uploads.listed() if name == "dataset" else {}
        shown = {
            option: labels.label(name, option) for option in (*grid.NAMED[name], value)
        } | files
        options = list(shown)
        common["accept_new_options"] = setting.typed
        st.selectbox(
            title, options, options.index(value), lambda own: shown.get(own, own), **common
        )
    elif setting.typed:
        st.text_input(title, value, **common)
    elif isinstance(value, int):
        st.number_input(title, value=value, step=int(setting.step or 1), **common)
    else:
        st.number_input(title, value=value, step=setting.step or 0.01, format="%g", **common)
