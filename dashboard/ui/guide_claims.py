"""One textbook claim on the Guide: its button, and what the experiment found."""

import streamlit as st

from actlab.charts import guide as charts
from actlab.experiment import Experiment
from actlab.guide.claims import Claim
from actlab.guide.results import Result
from ui import guide, show
from ui.guide import Guide, Question
from ui.studies import open_in_lab


def card(state: Guide, name: str, claim: Claim) -> None:
    question = state.question(name)
    with st.container(border=True, key=f"claim_{name}"):
        with st.container(horizontal=True, vertical_alignment="center"):
            guide.part("claim", claim)
            label = "Running…" if question.live() else "Run again" if question.asked else "Show me"
            st.button(
                label, key=f"show_{name}", width=120, disabled=question.live(),
                icon=":material/replay:" if question.asked else ":material/play_arrow:",
                on_click=question.ask, args=("claim",), kwargs={"name": name},
            )  # fmt: skip
        if label == "Running…" and not question.live():  # it ended while the button was drawn
            st.rerun()
        if question.asked:
            guide.awaiting(lambda: _result(state, name, question), question)


def _result(state: Guide, name: str, question: Question) -> None:
    if question.error:
        show.problem(question.error)
        return
    if question.answer() is None:
        return
    result = Result(**question.answer())
    plot = result.plot
    words, picture = st.columns(2, gap="medium")
    with words:
        guide.part("result", result)
        if result.experiments:
            _lab_buttons(state, name, result)
    with picture, st.container(gap="xsmall"):
        drawn = charts.evidence(plot.question, plot.scale, plot.along, len(plot.points))
        show.part("title", name, drawn.question, drawn.note)
        show.part("key", charts.series_colours(plot.points))
        show.chart(f"claim_{name}", drawn, plot.points)


def _lab_buttons(state: Guide, name: str, result: Result) -> None:
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall"):
        st.caption("Open in the Lab:", width="content")
        for label, settings in result.experiments.items():
            if st.button(label, key=f"lab_{name}_{label}"):
                open_in_lab(state.tab, Experiment(**settings))
