"""One run on screen: its verdict, charts and findings. The Lab and the Runs page both show it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import streamlit as st

from actlab.charts import board, units
from actlab.charts.chart import View
from actlab.diagnose import Diagnosis, diagnose
from actlab.report import selection, tables
from actlab.run import Run
from ui import browser, show

FAST_SECONDS = 0.1
# Rows below the first screen redraw less often, and out of step with each other.
SLOW_SECONDS = (1.1, 1.3, 1.7, 1.9, 2.1, 2.3)

Source = Callable[[], tuple[Run, int] | None]  # the run on screen and its frame, brought up to date


class Board:
    """Draws a run, and redraws it while `live()`. Its first row suits the run's problem, so when
    that changes the whole page is drawn again."""

    def __init__(self, source: Source, live: Callable[[], object], search: str = "") -> None:
        self._source, self._live, self._search = source, live, search
        self._first = self._leading()
        self._began = (now := live()) and (now, self._first)

    def first_screen(self, under_verdict: Callable[[], None] | None = None) -> None:
        def draw() -> None:
            if (shown := self._source()) is None:
                st.html(
                    "<div class='al-verdict'>Starting…</div>" if self._live() else "<div></div>"
                )
                return
            run, index = shown
            status = run.status if index == -1 else "running"
            show.part("verdict", _diagnosis(run, index), tables.progress(run, index), status)
            if under_verdict:
                with st.container():
                    under_verdict()
            if self._first and run.recording.setup.layers:
                recording, some = selection.drawn(run, self._search)
                if some:
                    st.caption(some)
                view = View(recording, index, outlined=not recording.setup.inspected)
                show.row(board.first_row(view, self._first), view)
                _units(view)

        self._ticking("first", draw, FAST_SECONDS)

    def the_rest(self) -> None:
        # The findings come last: their list grows, and would push the charts about.
        draws: list[Callable[[], None]] = [
            *(partial(self._later_row, row) for row in range(board.LATER_ROWS)),
            self._findings,
        ]
        for number, (draw, seconds) in enumerate(zip(draws, SLOW_SECONDS, strict=True)):
            self._ticking(f"later_{number}", draw, seconds)

    def _ticking(self, name: str, draw: Callable[[], None], seconds: float) -> None:
        browser.ticking(name, draw, seconds, self._state, since=self._began)

    def _state(self) -> object:
        first = self._leading()  # which reads the new frames
        return (live := self._live()) and (live, first)

    def _leading(self) -> board.Names:
        shown = self._source()
        return board.leading(shown[0].recording.setup, shown[0].diagnosis) if shown else ()

    def _later_row(self, number: int) -> None:
        if shown := self._source():
            view = View(selection.drawn(shown[0], self._search)[0], shown[1])
            for charts in board.later_rows(view, self._first)[number : number + 1]:
                show.row(charts, view)

    def _findings(self) -> None:
        if shown := self._source():
            with st.container(border=True):
                show.part(
                    "title", "findings", "What was found?", "Causes come before their effects."
                )
                show.part("findings", _diagnosis(*shown).findings, shown[0].experiment is None)


def scrubber(run: Run, index: int, key: str) -> None:
    """A slider over the run's frames, starting at `index`."""
    if len(steps := run.recording.steps.tolist()) > 1:
        key = _scrubber_key(run, key)
        st.select_slider(
            "Replay a step", steps, steps[index], key=key, label_visibility="collapsed"
        )


def scrubbed(run: Run, index: int, key: str) -> int:
    """The frame that it stands at: -1 for the last."""
    steps = run.recording.steps.tolist()
    step = st.session_state.get(_scrubber_key(run, key))
    return index if step is None else -1 if step == steps[-1] else steps.index(step)


def _scrubber_key(run: Run, key: str) -> str:
    return f"scrubber_{key}_{len(run.recording.frames)}"


def _diagnosis(run: Run, index: int) -> Diagnosis:
    return run.diagnosis if index == -1 else diagnose(run.recording.until(index))


def _units(view: View) -> None:
    clicked = st.session_state.get("chart_units", {}).get("selection", {}).get(units.SELECTION)
    if clicked:
        layer = min(int(clicked[0]["layer"]), len(view.numbers) - 1)
        unit = min(int(clicked[0]["unit"]), int(view.recording.sizes[layer]) - 1)
        view = replace(view, layer=layer, unit=unit)
    if view.recording.setup.inspected:  # it has no history
        with st.container(border=True):
            show.panel("units", units.UNIT_MAP, view)
        return
    responds = view.picture("responses") is not None
    columns = st.columns([3, 1.8, 1.2] if responds else [2.01, 1], border=True, gap="xsmall")
    with columns[0]:
        show.panel("units", units.UNIT_MAP, view, selection=units.SELECTION)
    with columns[1]:
        show.panel("unit", units.UNIT_HISTORY, view, title=units.describe(view))
    if responds:
        with columns[2]:
            show.panel("response", units.UNIT_RESPONSE, view)
