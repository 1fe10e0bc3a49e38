"""The Guide's gallery: the curve, slope and cost of each activation, or of a typed formula."""

from typing import Any

import streamlit as st

from actlab.charts import colours
from actlab.charts import guide as charts
from actlab.errors import InputError
from actlab.guide.results import Profile
from actlab.jobs.client import Job
from actlab.settings import activations, formula
from actlab.settings.activations import ACTIVATIONS
from actlab.settings.experiment import Experiment
from ui.common import link, show
from ui.common.tab import Tab
from ui.guide import markup

OWN_FORMULA = "Your own formula"
EXAMPLE_FORMULA = "x * sigmoid(1.702 * x)"
FADED_COLOUR = f"{colours.INK}55"  # a third as opaque, for the bars of the other activations
PLACEHOLDER_PIXELS = 480  # holds a profile's place while it is being measured


def gallery(tab: Tab) -> None:
    """Draw the choice of activation, and the profile of the chosen one."""
    name = st.pills(
        "Activation",
        [*ACTIVATIONS, OWN_FORMULA],
        default="relu",
        required=True,
        key="guide_activation",
        format_func=activations.label,
        label_visibility="collapsed",
        persist_state="session",
        wrap=True,
    )
    jobs = [tab.ensure_job("profiles", {"names": list(ACTIVATIONS)})]
    with st.container():
        if name == OWN_FORMULA:
            try:
                name = activations.check(_formula_box())
            except InputError as error:
                show.problem(error)
                return
        if name not in ACTIVATIONS:
            jobs.append(tab.ensure_job("profiles", {"names": [name]}, slot="formula"))
        markup.redraw_until_done("profile", lambda: _profile(tab, name, jobs), *jobs)


def _formula_box() -> str:
    text = st.text_input(
        "Formula of x",
        value=EXAMPLE_FORMULA,
        key="guide_formula",
        persist_state="session",
        placeholder=EXAMPLE_FORMULA,
    )
    st.caption(f"Use x, numbers, `+ - * / **` and {', '.join(formula.FUNCTIONS)}. Press Enter.")
    return text.strip() or EXAMPLE_FORMULA


def _profile(tab: Tab, name: str, jobs: list[Job]) -> None:
    """Draw one profile. The first job measures the named activations, and a second a formula."""
    profiles: dict[str, Any] = {}
    for job in jobs:
        if job.error:
            show.problem(job.error)
            if job is jobs[0] and st.button("Measure again"):
                tab.cancel_job("profiles")
                st.rerun()
            return
        profiles |= job.results
    if name not in profiles:
        st.container(border=True, height=PLACEHOLDER_PIXELS).caption("Measuring…")
        return

    profile = Profile(**profiles[name])
    colour = activations.colour(name)
    with st.container(border=True):
        text_column, curve_column, slope_column = st.columns(3, gap="medium")
        with text_column:
            _description(tab, name, profile)
        with curve_column:
            curve = charts.Trace(profile.x, profile.values, profile.flat, colour)
            show.panel("curve", charts.CURVE, curve)
        with slope_column:
            slope = charts.Trace(profile.x, profile.slopes, profile.flat, colour)
            show.panel("slope", charts.SLOPE, slope)
        _cost_chart(name, profiles)


def _description(tab: Tab, name: str, profile: Profile) -> None:
    is_formula = name not in ACTIVATIONS
    markup.part("name", activations.label(name), is_formula)
    if not is_formula:
        st.markdown(f"$\\displaystyle {ACTIVATIONS[name].latex}$")
    markup.part("profile", profile)
    if st.button("Train with it in the Lab", icon=":material/science:"):
        experiment = Experiment(activation=name, init=activations.recommended_init(name))
        link.open_in_lab(tab, experiment)


def _cost_chart(chosen: str, profiles: dict[str, Any]) -> None:
    """Draw the time that each activation takes, quickest first, with the chosen one in colour."""
    nanoseconds = {name: profile["nanoseconds"] for name, profile in profiles.items()}
    cost_by_label = {}
    bar_colours = []
    for name in sorted(nanoseconds, key=lambda name: nanoseconds[name]):
        label = activations.label(name) if name in ACTIVATIONS else "Yours"
        cost_by_label[label] = nanoseconds[name]
        bar_colours.append(activations.colour(name) if name == chosen else FADED_COLOUR)
    show.panel("cost", charts.COST, charts.Amounts(cost_by_label, bar_colours))
