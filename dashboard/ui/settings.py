"""The sidebar's controls: one for each setting of the experiment."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import streamlit as st

from actlab import data
from actlab.errors import InputError
from actlab.settings import grid, labels
from actlab.settings.experiment import SETTINGS, Experiment, parse_setting
from actlab.settings.labels import AS_WRITTEN
from actlab.settings.task import CHANGES, AnySettings, TaskSettings
from ui import networks, own_data, show, uploads
from ui.tab import Tab

# The rest are in a popover.
IN_VIEW = ("network", "activation", "init", "init_scale", "bias", "lr", "dataset")
NETWORK_HELP = "The CNN and the transformer learn digits. `actlab --task FILE` adds your own model."
GROUPS = ("Network", "Training", "Task")


def take_changes(tab: Tab) -> str | None:
    """Bring the tab's experiment up to date with its controls. Returns why that is refused."""
    # Comparing, and not a callback, so that no rerun can miss a change.
    own_data.remember(tab)
    shown = _on_controls(tab.experiment)
    held = {name: st.session_state.get(tab.key(f"set_{name}"), shown[name]) for name in shown}
    refused = tab.link_fault
    changes = {name: value for name, value in held.items() if value != shown[name]}
    if "network" in changes:
        networks.switch(tab, changes["network"])
        refused = None
    elif changes:
        try:
            tab.experiment = _changed(tab, changes)
            refused = tab.link_fault = None
            if _on_controls(tab.experiment) != held:  # text was tidied, or a list set the depth
                tab.use(tab.experiment)
        except InputError as error:
            refused = f"Not applied. {error}"
    networks.follow_edits(tab)
    if refused:
        show.problem(refused)
    else:
        st.empty()  # keeps everything below in its place
    return refused


def sidebar(tab: Tab, fault: str | None, varied: Collection[str] = ()) -> None:
    """Settings that the page varies itself are greyed out. The popover repeats a `fault`, as it
    may cover the page's own message."""
    shown, own = _on_controls(tab.experiment), tab.experiment

    def control(name: str) -> None:
        _control(own, name, shown[name], key=tab.key(f"set_{name}"), disabled=name in varied)

    with st.sidebar:
        offered, key = networks.offered(tab), tab.key("set_network")
        index = list(offered).index(shown.pop("network"))
        st.selectbox("Network", offered, index, offered.__getitem__, key, NETWORK_HELP)
        for name in filter(shown.__contains__, IN_VIEW):
            control(name)
        if isinstance(own, Experiment) and own.files:
            _target(own, key=tab.key("set_target"), disabled="dataset" in varied)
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
                            if own.offered[name].group == group and name not in IN_VIEW:
                                control(name)
            if isinstance(own, Experiment):
                own_data.button(tab, own)


def styles() -> str:
    """Hides a control under its old key, which stays below the new one until the rerun ends."""
    controls = (
        ", ".join(f'[class*="st-key-set_{name}_{digit}"]' for digit in range(10))
        for name in (*IN_VIEW, "target")
    )
    return "".join(f":is({own}) ~ :is({own}) {{ display: none }}" for own in controls)


def _as_written(experiment: AnySettings) -> dict[str, Any]:
    """What each control shows while a task's setting is not changed."""
    if not isinstance(experiment, TaskSettings):
        return {}
    shown = {name: AS_WRITTEN if name in (*grid.NAMED, "bias") else None for name in CHANGES}
    own = {"lr": experiment.written_lr, "init_scale": 1.0, "device": ""}
    return shown | own | {"normalize": False, "unfreeze": False}


def _on_controls(experiment: AnySettings) -> dict[str, Any]:
    text, written = experiment.to_text(), _as_written(experiment)
    shown = {
        name: text.get(name) if setting.typed else getattr(experiment, name)
        for name, setting in experiment.offered.items()
        if setting.group or name == "target"
    }
    unchanged = {name: value for name, value in written.items() if shown[name] is None}
    return shown | unchanged | {"network": networks.name_of(experiment)}


def _changed(tab: Tab, changes: dict[str, Any]) -> AnySettings:
    """Changes made in mid-run belong to the run that they were made in."""
    offered, written = tab.experiment.offered, _as_written(tab.experiment)
    parsed = {n: parse_setting(n, v or "") if offered[n].typed else v for n, v in changes.items()}
    parsed |= {name: None for name, value in written.items() if changes.get(name, ()) == value}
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


def _control(experiment: AnySettings, name: str, value: Any, **common: Any) -> None:
    setting, written = experiment.offered[name], _as_written(experiment)
    unchanged = [written[name]] if name in written else []
    title, common["help"] = setting.title, setting.tooltip or setting.help
    if setting.stops:
        stops = list({*map(float, setting.stops), value, *unchanged})
        stops.sort(key=lambda stop: -1e-9 if stop == AS_WRITTEN else stop)
        st.select_slider(title, stops, value, labels.show, **common)
    elif isinstance(value, bool):
        st.toggle(title, value, **common)
    elif name in grid.NAMED:
        files = uploads.listed() if name == "dataset" else {}
        shown = {
            option: labels.label(name, option) for option in (*unchanged, *grid.NAMED[name], value)
        } | files
        options = list(shown)
        common["accept_new_options"] = setting.typed
        st.selectbox(
            title, options, options.index(value), lambda own: shown.get(own, own), **common
        )
    elif setting.typed:
        st.text_input(title, value, placeholder=AS_WRITTEN if unchanged else None, **common)
    else:
        whole = isinstance(Experiment.model_fields[name].default, int)
        common |= (
            {"step": int(setting.step or 1)}
            if whole
            else {"step": setting.step or 0.01, "format": "%g"}
        )
        st.number_input(title, value=value, placeholder=AS_WRITTEN if unchanged else None, **common)
