"""The Guide: each activation, and the textbook's claims put to the test."""

import streamlit as st

from actlab.guide.claims import CHAPTERS, HIDDEN_ADVICE, OUTPUT_ADVICE
from ui.common.tab import Tab
from ui.guide import claims, curves, markup, softmax

SECTIONS = {
    "curves": "Meet the curves",
    "softmax": "Softmax, for the output",
    "claims": "Is the textbook right?",
    "choosing": "Which should I use?",
}
TEXT_PIXELS = 760  # the width of a paragraph


def section(anchor: str, introduction: str) -> None:
    st.header(SECTIONS[anchor], anchor=anchor)
    st.markdown(introduction, width=TEXT_PIXELS)


tab: Tab = st.session_state.tab
markup.styles()
markup.part("contents", SECTIONS)

section(
    "curves",
    "A unit adds up its inputs and passes the sum through a curve, its *activation*. It learns by "
    "following that curve's slope, so most trouble begins where the curve is flat.",
)
curves.gallery(tab)

section(
    "softmax",
    "Softmax turns one score for each class, its *logit*, into probabilities that add up to 1. "
    "Push one score far above the rest, and watch every slope vanish. That is why it is paired "
    "with cross-entropy, whose logarithm cancels the flattening.",
)
softmax.sliders_and_charts()

section(
    "claims",
    "Each button runs a real experiment on this computer, and reports what it measured, whether "
    "or not the textbook agrees. In the charts, thin lines and pale bands run from the lowest "
    "seed to the highest.",
)
for chapter, claims_by_name in CHAPTERS.items():
    st.subheader(chapter, anchor=False)
    for name, claim in claims_by_name.items():
        claims.card(tab, name, claim)

section("choosing", "These are starting points. The Compare page tests them on your own data.")
hidden, output = st.columns(2, border=True)
with hidden:
    markup.part("advice", "In hidden layers", HIDDEN_ADVICE)
with output:
    markup.part("advice", "At the output", OUTPUT_ADVICE)
