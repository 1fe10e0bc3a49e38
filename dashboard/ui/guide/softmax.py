"""The Guide's softmax demonstration: three logits, their probabilities and their slopes."""

import numpy as np
import streamlit as st

from actlab.charts import colours
from actlab.charts import guide as charts
from actlab.guide import softmax
from ui.common import show

INITIAL_LOGITS = {"Cat": 2.0, "Dog": 1.0, "Fox": 0.0}
LARGEST_LOGIT = 10.0


@st.fragment
def sliders_and_charts() -> None:
    """Draw the demonstration. As a fragment, it is all that reruns when a slider moves."""
    box = st.container(border=True)
    slider_column, probability_column, slope_column = box.columns(3, gap="medium")
    with slider_column:
        logits = [_logit_slider(name, initial) for name, initial in INITIAL_LOGITS.items()]
    with probability_column:
        probabilities = softmax.probabilities(logits)
        show.panel("probabilities", charts.PROBABILITIES, _by_class(probabilities))
        terms = " + ".join(f"{probability:.3f}" for probability in probabilities)
        st.text(f"{terms} = {probabilities.sum():.3f}")
    with slope_column:
        slopes = softmax.slopes(logits)
        show.panel("softmax_slopes", charts.SOFTMAX_SLOPES, _by_class(slopes))
        st.text(f"Steepest slope: {slopes.max():.2g}")


def _logit_slider(class_name: str, initial: float) -> float:
    return st.slider(
        f"Score for {class_name.lower()}",
        min_value=-LARGEST_LOGIT,
        max_value=LARGEST_LOGIT,
        value=initial,
        step=0.5,
        format="%.1f",
    )


def _by_class(values: np.ndarray) -> charts.Amounts:
    value_by_class = dict(zip(INITIAL_LOGITS, values, strict=True))
    return charts.Amounts(value_by_class, colours.SERIES[: len(INITIAL_LOGITS)])
