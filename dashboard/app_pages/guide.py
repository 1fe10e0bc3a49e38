"""The Guide: each activation, and the textbook's claims put to the test."""

import streamlit as st

from actlab.guide import advice
from actlab.guide.claims import CHAPTERS
from ui import guide, guide_claims, guide_curves
from ui.tab import current

SECTIONS = {
    "curves": "Meet the curves",
    "softmax": "Softmax, for the output",
    "claims": "Is the textbook right?",
    "choosing": "Which should I use?",
}

tab = current()
state = tab.part(guide.Guide)
guide.styles()


def section(anchor: str, lead: str) -> None:
    st.header(SECTIONS[anchor], anchor=anchor)
    st.markdown(lead, width=760)


guide.part("contents", SECTIONS)

section(
    "curves",
    "A unit adds up its inputs and passes the sum through a curve, its *activation*. It learns by "
    "following that curve's slope, so most trouble begins where the curve is flat.",
)
guide_curves.gallery(state)

section(
    "softmax",
    "Softmax turns one score for each class, its *logit*, into probabilities that add up to 1. "
    "Push one score far above the rest, and watch every slope vanish. That is why it is paired "
    "with cross-entropy, whose logarithm cancels the flattening.",
)
guide_curves.softmax_sliders()

section(
    "claims",
    "Each button runs a real experiment on this computer, and reports what it measured, whether "
    "or not the textbook agrees. In the charts, thin lines and pale bands run from the lowest "
    "seed to the highest.",
)
for chapter, claims in CHAPTERS.items():
    st.subheader(chapter, anchor=False)
    for name, claim in claims.items():
        guide_claims.card(state, name, claim)

section("choosing", "These are starting points. The Compare page tests them on your own data.")
hidden, output = st.columns(2, border=True)
with hidden:
    guide.part("advice", "In hidden layers", advice.HIDDEN)
with output:
    guide.part("advice", "At the output", advice.OUTPUT)
