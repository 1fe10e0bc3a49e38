"""Controls for what a page varies. Their values are kept as text in the tab's extras, so that they
outlast a change of page and can come from a link."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import streamlit as st

from actlab.settings.activations import ACTIVATIONS
from actlab.settings.experiment import SETTINGS
from actlab.settings.grid import NAMED, RANGES, parse_values
from actlab.settings.labels import label
from actlab.settings.task import TaskSettings
from ui import show
from ui.tab import Tab

T = TypeVar("T")


def title(name: str) -> str:
    return (SETTINGS | TaskSettings.offered)[name].title


def choice(tab: Tab, key: str, heading: str, options: Sequence[T], default: T, **style: Any) -> T:
    index = options.index(_held(tab, key, options, default))
    return _keep(tab, key, st.selectbox(heading, options, index, key=tab.key(key), **style))


def switch(tab: Tab, key: str, heading: str, options: Mapping[str, str]) -> str:
    """Buttons side by side. The first is the default."""
    held = _held(tab, key, list(options), next(iter(options)))
    chosen = st.segmented_control(
        heading, list(options), default=held, format_func=options.__getitem__, required=True,
        key=tab.key(key), label_visibility="collapsed",
    )  # fmt: skip
    return _keep(tab, key, chosen or held)


def step(tab: Tab, steps: Sequence[int]) -> int | None:
    """One of the steps, or None to let each chart choose."""
    options = ["Auto", *map(str, steps)]
    chosen = st.select_slider(
        "Step of the by-layer charts", options,
        tab.extras["step"] if tab.extras.get("step") in options else "Auto",
        lambda text: "Auto step" if text == "Auto" else f"Step {int(text):,}",
        key=tab.key(f"step_{steps[-1]}"), label_visibility="collapsed",
    )  # fmt: skip
    return None if _keep(tab, "step", chosen) == "Auto" else int(chosen)


def setting(tab: Tab, key: str, heading: str, default: str) -> str:
    variable = [name for name in tab.experiment.offered if name in RANGES | NAMED]
    return choice(tab, key, heading, variable, default, format_func=title, width=150)


def values(tab: Tab, key: str, name: str, default: str, heading: str = "Values") -> str:
    """A setting's values, as text. Each setting remembers its own."""
    own = f"{key}_{name}"
    text = tab.extras.setdefault(own, tab.extras.pop(key, default))
    if name not in NAMED:
        help = "Numbers with commas between them, or a range: `0.001..1/8` is 8 from 0.001 to 1."
        return _keep(tab, own, st.text_input(heading, text, key=tab.key(own), help=help))
    held = parse_values(name, text)
    options = dict.fromkeys([*NAMED[name], *held])
    typed = name == "activation"
    chosen = st.multiselect(
        heading, options, held, partial(label, name), tab.key(own), accept_new_options=typed
    )
    return _keep(tab, own, ", ".join(chosen))


def second_activation(tab: Tab, *, disabled: bool) -> str:
    options = list(dict.fromkeys(["", *ACTIVATIONS, tab.extras.get("beside", "")]))
    chosen = choice(
        tab,
        "beside",
        "A second activation",
        options,
        "",
        format_func=lambda name: (
            f"Beside {label('activation', name)}" if name else "One activation"
        ),
        width=180,
        disabled=disabled,
        label_visibility="collapsed",
    )
    return "" if disabled else chosen


def fair(tab: Tab, *, disabled: bool) -> bool:
    chosen = st.toggle(
        "Own initialisation",
        _held(tab, "fair", (False, True), False),
        key=tab.key("fair"),
        disabled=disabled,
        help="For a fair fight, each activation starts as it should: He for rectifiers, Xavier "
        "for sigmoid and tanh, LeCun for SELU and linear.",
    )
    return _keep(tab, "fair", chosen) and not disabled


def _held(tab: Tab, key: str, options: Sequence[T], default: T) -> T:
    by_text, wanted = {str(option): option for option in options}, tab.extras.get(key, str(default))
    if wanted not in by_text:
        show.problem(f"{key}: the link's value {wanted[:40]!r} is not one of the choices.")
    return by_text.get(wanted, default)


def _keep(tab: Tab, key: str, value: T) -> T:
    tab.extras[key] = str(value)
    return value
