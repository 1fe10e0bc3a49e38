"""The Map's diagrams, one for each activation, and the key to their colours."""

from collections import Counter

import streamlit as st

from actlab.charts import phase
from actlab.charts.colours import VERDICT_COLOURS
from actlab.diagnose import STATES
from actlab.jobs.client import Job
from actlab.report.outcomes import Outcome
from actlab.settings.grid import Grid
from actlab.settings.labels import label
from ui.common import show, studies, varying
from ui.common.tab import Tab
from ui.map.controls import MapChoices


def draw(tab: Tab, choices: MapChoices, grid: Grid, job: Job) -> None:
    """Draw the cells that have finished. A click on one opens its run in the Lab."""
    outcomes = studies.outcomes(job)
    st.caption(f"{len(outcomes):,} of {len(grid):,} runs")

    design = phase.chart(
        choices.colour, varying.title_of(choices.across), varying.title_of(choices.up)
    )
    headings = _headings(choices, grid)
    columns = st.columns(len(headings), border=True, gap="xsmall")
    for side, (column, heading) in enumerate(zip(columns, headings, strict=True)):
        diagram = phase.Diagram(
            across=_axis_labels(grid, choices.across),
            up=_axis_labels(grid, choices.up),
            cells=range(side, len(grid), len(headings)),  # the activation is the fastest axis
            outcomes=outcomes,
        )
        with column:
            clicked = show.panel(
                f"map{side}", design, diagram, selection=phase.SELECTION, heading=heading
            )
        if clicked:
            studies.open_cell(tab, grid, job, int(clicked["cell"]))

    show.part(
        "key", _verdict_key(outcomes) if choices.colour == "verdict" else phase.OFF_SCALE_COLOURS
    )


def _headings(choices: MapChoices, grid: Grid) -> list[str]:
    """Return each diagram's heading. The only diagram has none, and shows the chart's question."""
    if not choices.beside:
        return [""]
    return [f"Where does {name} break?" for name in _axis_labels(grid, "activation")]


def _axis_labels(grid: Grid, setting: str) -> list[str]:
    return [label(setting, value) for value in grid.axes[setting]]


def _verdict_key(outcomes: dict[int, Outcome]) -> dict[str, str]:
    """Return the colours of the verdicts that occur, by a label that counts them."""
    counts = Counter(outcome["state"] for outcome in outcomes.values())
    return {
        f"{title} ({counts[state]})": VERDICT_COLOURS[state]
        for state, title in STATES.items()
        if counts[state]
    }
