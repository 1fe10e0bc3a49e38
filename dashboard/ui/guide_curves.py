"""The Guide's profiles: each activation, a typed formula, and softmax."""

import streamlit as st

from actlab.charts import colours
from actlab.charts import guide as charts
from actlab.errors import InputError
from actlab.guide import softmax
from actlab.guide.results import Profile
from actlab.jobs.client import Job
from actlab.settings import activations, formula
from actlab.settings.activations import ACTIVATIONS
from actlab.settings.experiment import Experiment
from ui import guide, show
from ui.link import open_in_lab
from ui.tab import Tab

OWN = "Your own formula"
EXAMPLE = "x * sigmoid(1.702 * x)"
FADED = f"{colours.INK}55"
LOGITS = {"Cat": 2.0, "Dog": 1.0, "Fox": 0.0}
LOGIT_REACH = 10.0


def gallery(tab: Tab) -> None:
    name = st.pills(
        "Activation", [*ACTIVATIONS, OWN], default="relu", required=True, key="guide_activation",
        format_func=activations.label, label_visibility="collapsed", persist_state="session",
        wrap=True,
    )  # fmt: skip
    table = asked = tab.follow("profiles", {"names": list(ACTIVATIONS)})
    with st.container():
        if name == OWN:
            try:
                name = activations.check(_formula_box())
            except InputError as error:
                show.problem(error)
                return
        if name not in ACTIVATIONS:
            asked = tab.follow("profiles", {"names": [name]}, slot="formula")
        guide.awaiting("profile", lambda: _profile(tab, name, table, asked), table, asked)


def _formula_box() -> str:
    text = st.text_input(
        "Formula of x", EXAMPLE, key="guide_formula", persist_state="session", placeholder=EXAMPLE
    )
    st.caption(f"Use x, numbers, `+ - * / **` and {', '.join(formula.FUNCTIONS)}. Press Enter.")
    return text.strip() or EXAMPLE


def _profile(tab: Tab, name: str, table: Job, asked: Job) -> None:
    if error := table.error or asked.error:
        show.problem(error)
        if table.error and st.button("Measure again"):
            tab.cancel("profiles")
            st.rerun()
        return
    measured = table.results | asked.results
    if name not in measured:
        st.container(border=True, height=480).caption("Measuring…")
        return
    own, colour = Profile(**measured[name]), activations.colour(name)
    with st.container(border=True):
        words, curve, slope = st.columns(3, gap="medium")
        with words:
            guide.part("name", activations.label(name), name not in ACTIVATIONS)
            if name in ACTIVATIONS:
                st.markdown(f"$\\displaystyle {ACTIVATIONS[name].latex}$")
            guide.part("profile", own)
            if st.button("Train with it in the Lab", icon=":material/science:"):
                start = activations.recommended_init(name)
                open_in_lab(tab, Experiment(activation=name, init=start))
        with curve:
            show.panel("curve", charts.CURVE, charts.Trace(own.x, own.values, own.flat, colour))
        with slope:
            show.panel("slope", charts.SLOPE, charts.Trace(own.x, own.slopes, own.flat, colour))
        order = sorted(measured, key=lambda other: measured[other]["nanoseconds"])
        costs = {
            activations.label(other) if other in ACTIVATIONS else "Yours": measured[other][
                "nanoseconds"
            ]
            for other in order
        }
        shades = [colour if other == name else FADED for other in order]
        show.panel("cost", charts.COST, charts.Amounts(costs, shades))


@st.fragment
def softmax_sliders() -> None:
    sliders, left, right = st.container(border=True).columns(3, gap="medium")
    logits = [
        sliders.slider(f"Score for {name.lower()}", -LOGIT_REACH, LOGIT_REACH, start, 0.5, "%.1f")
        for name, start in LOGITS.items()
    ]
    shares, slopes = softmax.probabilities(logits), softmax.slopes(logits)
    for column, name, chart, values in (
        (left, "probabilities", charts.PROBABILITIES, shares),
        (right, "softmax_slopes", charts.SOFTMAX_SLOPES, slopes),
    ):
        with column:
            by_class = dict(zip(LOGITS, values, strict=True))
            show.panel(name, chart, charts.Amounts(by_class, colours.SERIES[: len(LOGITS)]))
    left.text(f"{' + '.join(f'{share:.3f}' for share in shares)} = {shares.sum():.3f}")
    right.text(f"Steepest slope: {slopes.max():.2g}")
