"""The sidebar: one control for each setting of the experiment.

A page first calls `take_changes`, and draws the sidebar later, once it knows which settings it
varies itself.
"""

from collections.abc import Collection
from typing import Any

import streamlit as st

from actlab.errors import InputError
from actlab.settings.experiment import Experiment
from actlab.settings.parsing import parse_setting
from actlab.settings.task import AnySettings
from ui.common import networks, own_data, setting_controls, show, uploads
from ui.common.tab import Tab

# These stand in the sidebar itself, under the choice of network. The rest are in a popover.
MAIN_SETTINGS = ("activation", "init", "init_scale", "bias", "lr", "dataset")
POPOVER_GROUPS = ("Network", "Training", "Task")
POPOVER_PIXELS = 560
NETWORK_HELP = "The CNN and the transformer learn digits. `actlab --task FILE` adds your own model."


def take_changes(tab: Tab) -> str | None:
    """Bring the tab's experiment up to date with its controls.

    If a change or the page's link was refused, this shows why and returns that message.
    """
    own_data.remember_reading(tab)
    # Changes are found by comparing, since an interrupted rerun can miss a callback.
    drawn = setting_controls.values_for(tab.experiment)
    reported = {name: st.session_state.get(_key(tab, name), drawn[name]) for name in drawn}
    changes = {name: value for name, value in reported.items() if value != drawn[name]}

    error_message = tab.link_error
    if "network" in changes:
        networks.switch(tab, changes["network"])
        error_message = None
    elif changes:
        error_message = _apply(tab, changes, reported)
    networks.reload_if_edited(tab)

    if error_message:
        show.problem(error_message)
    else:
        st.empty()  # keeps everything below in its place
    return error_message


def _apply(tab: Tab, changes: dict[str, Any], reported: dict[str, Any]) -> str | None:
    """Change the tab's experiment, or return why that is refused."""
    try:
        tab.experiment = _changed_experiment(tab, changes)
    except InputError as error:
        return f"Not applied. {error}"
    tab.link_error = None
    # The controls need new values if text was tidied, or if a list of widths set the depth.
    if setting_controls.values_for(tab.experiment) != reported:
        tab.use(tab.experiment)
    return None


def _changed_experiment(tab: Tab, changes: dict[str, Any]) -> AnySettings:
    experiment = tab.experiment
    as_written = setting_controls.values_as_written(experiment)
    settings: dict[str, Any] = {}
    for name, value in changes.items():
        if name in as_written and value == as_written[name]:
            settings[name] = None  # the task's own code decides again
        elif experiment.offered[name].typed:
            settings[name] = parse_setting(name, value or "")
        else:
            settings[name] = value

    if "dataset" in changes:
        settings |= own_data.reading_of(tab, changes["dataset"])
        uploads.check_allowed(changes["dataset"])
    elif "target" in changes:
        settings["task"] = "auto"
    # Changes made in mid-run belong to the run that they were made in.
    return experiment.replace(**settings, events=())


def draw(tab: Tab, error_message: str | None, varied: Collection[str] = ()) -> None:
    """Draw the controls. Those of the settings that the page has `varied` are greyed out."""
    experiment = tab.experiment
    values = setting_controls.values_for(experiment)
    network = values.pop("network")

    def control(name: str) -> None:
        setting_controls.draw(
            experiment, name, values[name], key=_key(tab, name), disabled=name in varied
        )

    with st.sidebar:
        _network_control(tab, network)
        for name in MAIN_SETTINGS:
            if name in values:
                control(name)
        if isinstance(experiment, Experiment) and experiment.files:
            setting_controls.draw_target(
                experiment, key=_key(tab, "target"), disabled="dataset" in varied
            )
        buttons = st.container(horizontal=True, gap="xsmall")

    with buttons.popover("More settings", width="stretch"):
        with st.container(width=POPOVER_PIXELS):
            if error_message:  # again, since the popover may cover the page's own message
                show.problem(error_message)
        columns = st.container(width=POPOVER_PIXELS).columns(len(POPOVER_GROUPS))
        for column, group in zip(columns, POPOVER_GROUPS, strict=True):
            with column:
                st.caption(group)
                for name in values:
                    if experiment.offered[name].group == group and name not in MAIN_SETTINGS:
                        control(name)
    if isinstance(experiment, Experiment):
        with buttons:
            own_data.button(tab, experiment)


def _network_control(tab: Tab, network: str) -> None:
    labels = networks.offered(tab)
    st.selectbox(
        "Network",
        options=list(labels),
        index=list(labels).index(network),
        format_func=labels.__getitem__,
        key=_key(tab, "network"),
        help=NETWORK_HELP,
    )


def _key(tab: Tab, setting: str) -> str:
    return tab.key(f"set_{setting}")


def styles() -> str:
    """Return CSS that hides a control's outgoing copy.

    A control under its old key stays below the new one until the rerun ends.
    """
    rules = []
    for name in ("network", *MAIN_SETTINGS, "target"):
        # The digit keeps "set_init_" from matching "set_init_scale_" too.
        any_edition = ", ".join(f'[class*="st-key-set_{name}_{digit}"]' for digit in range(10))
        rules.append(f":is({any_edition}) ~ :is({any_edition}) {{ display: none }}")
    return "".join(rules)
