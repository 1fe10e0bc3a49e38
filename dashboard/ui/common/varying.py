"""Controls for what a page varies, such as the Map's axes.

Each draws a control and returns its value. The value is also kept as text in `tab.choices`, under
the `name` that it has in a link. So it outlasts a change of page, and can come from a link.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import streamlit as st

from actlab.settings.experiment import SETTINGS
from actlab.settings.grid import NAMED_VALUES, RANGES, parse_values
from actlab.settings.labels import label
from actlab.settings.task import TaskSettings
from ui.common import show
from ui.common.tab import Tab

T = TypeVar("T")

RANGE_HELP = "Numbers with commas between them, or a range: `0.001..1/8` is 8 from 0.001 to 1."
OWN_INIT_HELP = (
    "For a fair fight, each activation starts as it should: He for rectifiers, Xavier "
    "for sigmoid and tanh, LeCun for SELU and linear."
)
SEED_COUNTS = range(1, 11)


def title_of(setting: str) -> str:
    return (SETTINGS | TaskSettings.offered)[setting].title


def list_box(
    tab: Tab, name: str, heading: str, options: Sequence[T], default: T, **widget: Any
) -> T:
    """Let the user choose one option from a list. `widget` goes to `st.selectbox`."""
    index = options.index(_recall(tab, name, options, default))
    chosen = st.selectbox(heading, options, index, key=tab.key(name), **widget)
    return remember(tab, name, chosen)


def switch(tab: Tab, name: str, heading: str, labels: Mapping[str, str]) -> str:
    """Let the user choose among buttons that stand side by side. The first is the default."""
    options = list(labels)
    previous = _recall(tab, name, options, default=options[0])
    chosen = st.segmented_control(
        heading,
        options,
        default=previous,
        format_func=labels.__getitem__,
        required=True,
        key=tab.key(name),
        label_visibility="collapsed",
    )
    return remember(tab, name, chosen or previous)


def setting(tab: Tab, name: str, heading: str, default: str) -> str:
    """Let the user choose which setting to vary."""
    variable = [offered for offered in tab.experiment.offered if offered in RANGES | NAMED_VALUES]
    return list_box(tab, name, heading, variable, default, format_func=title_of, width=150)


def values(tab: Tab, name: str, setting: str, default: str, heading: str = "Values") -> str:
    """Let the user give a setting's values, and return them as text.

    Each setting remembers its own values. Those from a link go to the setting that is shown first.
    """
    name_for_setting = f"{name}_{setting}"
    initial_text = tab.choices.pop(name, default)
    text = tab.choices.setdefault(name_for_setting, initial_text)
    key = tab.key(name_for_setting)
    if setting not in NAMED_VALUES:
        typed = st.text_input(heading, text, key=key, help=RANGE_HELP)
        return remember(tab, name_for_setting, typed)

    previous = parse_values(setting, text)
    chosen = st.multiselect(
        heading,
        options=list(dict.fromkeys([*NAMED_VALUES[setting], *previous])),
        default=previous,
        format_func=partial(label, setting),
        key=key,
        accept_new_options=setting == "activation",  # for a formula
    )
    return remember(tab, name_for_setting, ", ".join(chosen))


def seed_count(tab: Tab, name: str, default: int, **widget: Any) -> int:
    return list_box(tab, name, "Seeds", SEED_COUNTS, default, width=80, **widget)


def own_init(tab: Tab, *, disabled: bool) -> bool:
    """Ask whether each activation gets the initialisation that suits it. Disabled, it is off."""
    chosen = st.toggle(
        "Own initialisation",
        value=_recall(tab, "fair", (False, True), default=False),
        key=tab.key("fair"),
        disabled=disabled,
        help=OWN_INIT_HELP,
    )
    remember(tab, "fair", chosen)
    return chosen and not disabled


def remember(tab: Tab, name: str, value: T) -> T:
    """Keep a control's value among the page's choices, and return it."""
    tab.choices[name] = str(value)
    return value


def _recall(tab: Tab, name: str, options: Sequence[T], default: T) -> T:
    """Return the option that was remembered or that a link gave, or else the default."""
    option_by_text = {str(option): option for option in options}
    text = tab.choices.get(name, str(default))
    if text not in option_by_text:
        show.problem(f"{name}: the link's value {text[:40]!r} is not one of the choices.")
        return default
    return option_by_text[text]
