"""Controls for what a page varies. Their values are kept as text in the tab's extras, so that they
outlast a change of page and can come from a link."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import streamlit as st

from actlab.activations import ACTIVATIONS
from actlab.experiment import Experiment
from actlab.studies import axes
from ui import show
from ui.settings import label

T = TypeVar("T")
Extras = dict[str, str]

SETTINGS = [name for name in Experiment.model_fields if name in axes.RANGES | axes.NAMED]


def title(name: str) -> str:
    return Experiment.model_fields[name].title or name


def choice(
    extras: Extras, key: str, heading: str, options: Sequence[T], default: T, **style: Any
) -> T:
    chosen = st.selectbox(heading, options, _index(extras, key, options, default), key=key, **style)
    return _keep(extras, key, chosen)


def setting(extras: Extras, key: str, heading: str, default: str) -> str:
    return choice(extras, key, heading, SETTINGS, default, format_func=title, width=150)


def values(extras: Extras, key: str, name: str, default: str) -> str:
    """A setting's values, as text. Each setting remembers its own."""
    own = f"{key}_{name}"
    text = extras.setdefault(own, extras.pop(key, default))
    if name not in axes.NAMED:
        help = "Numbers with commas between them, or a range: `0.001..1/8` is 8 from 0.001 to 1."
        return _keep(extras, own, st.text_input("Values", text, key=own, help=help))
    held = axes.parse_values(name, text)
    options = dict.fromkeys([*axes.NAMED[name], *held])
    typed = name == "activation"
    chosen = st.multiselect(
        "Values", options, held, partial(label, name), own, accept_new_options=typed
    )
    return _keep(extras, own, ", ".join(chosen))


def second_activation(extras: Extras, *, disabled: bool) -> str:
    options = list(dict.fromkeys(["", *ACTIVATIONS, extras.get("beside", "")]))
    chosen = choice(
        extras,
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


def fair(extras: Extras, *, disabled: bool) -> bool:
    chosen = st.toggle(
        "Own initialisation",
        bool(_index(extras, "fair", (False, True), False)),
        key="fair",
        disabled=disabled,
        help="For a fair fight, each activation starts as it should: He for rectifiers, Xavier "
        "for sigmoid and tanh, LeCun for SELU and linear.",
    )
    return _keep(extras, "fair", chosen) and not disabled


def _index(extras: Extras, key: str, options: Sequence[T], default: T) -> int:
    texts, wanted = [str(option) for option in options], extras.get(key, str(default))
    if wanted not in texts:
        show.problem(f"{key}: the link's value {wanted[:40]!r} is not one of the choices.")
    return texts.index(wanted if wanted in texts else str(default))


def _keep(extras: Extras, key: str, value: T) -> T:
    extras[key] = str(value)
    return value
