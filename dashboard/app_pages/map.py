"""Map: a phase diagram over two settings."""

from collections import Counter
from functools import partial
from typing import Any

import streamlit as st

from actlab.charts import phase
from actlab.charts.colours import VERDICT_COLOURS
from actlab.diagnose import STATES
from actlab.errors import InputError
from actlab.report import export
from actlab.settings.experiment import Experiment
from actlab.settings.grid import COUNT, parse_values, usual
from actlab.settings.labels import label
from ui import browser, exports, link, settings, show, studies, varying
from ui.tab import Tab

MOST_CELLS = 10_000
TASK_COUNT = 6  # values on each axis, as a task's cell takes a hundred times as long

tab: Tab = st.session_state.tab
fault = settings.take_changes(tab)
count = COUNT if isinstance(tab.experiment, Experiment) else TASK_COUNT

with st.container(horizontal=True, vertical_alignment="bottom"):
    across = varying.setting(tab, "across", "Across", "lr")
    across_text = varying.values(tab, "across_values", across, usual(across, count))
    up = varying.setting(tab, "up", "Up", "init_scale")
    up_text = varying.values(tab, "up_values", up, usual(up, count))
toolbar = st.container(horizontal=True, vertical_alignment="center")
with toolbar:
    colouring = varying.switch(tab, "colour", "Colour by", phase.COLOURINGS)
    beside = varying.second_activation(tab, disabled="activation" in (across, up))
    fair = varying.fair(tab, disabled=not beside or "init" in (across, up))
settings.sidebar(tab, fault or studies.trouble(tab.jobs.get("map")), [across, up, *["init"] * fair])
axes = {"across": across, "across_values": across_text, "up": up, "up_values": up_text}
link.write(tab.experiment, **axes, beside=beside, fair=fair, colour=colouring)

with studies.or_refused(tab, "map"):
    if across == up:
        raise InputError("Choose two different settings for the two axes.")
    varied = {up: parse_values(up, up_text), across: parse_values(across, across_text)}
    if beside:
        varied["activation"] = list(dict.fromkeys([tab.experiment.activation, beside]))
    grid = studies.grid(tab, varied, most=MOST_CELLS, own_init=fair)
job = tab.follow("map", studies.arguments(grid))

with toolbar:
    if job.live and not job.cancelled:
        st.button("Cancel", icon=":material/stop:", on_click=lambda: job.tell(cancelled=True))
    elif len(job.results) < len(grid):
        resume: Any = partial(tab.start, "map", job.arguments, results=job.results)
        st.button("Resume", icon=":material/play_arrow:", on_click=resume)
    with st.container(width=110):
        title = f"Map of {' '.join(grid.axes)} on {grid.base.describe(without=grid.varied)}"
        exports.download(
            "Export CSV", title, ".csv", lambda: export.table_csv(grid.table(studies.outcomes(job)))
        )
studies.show_trouble(tab, job)


def diagrams() -> None:
    outcomes, sides = studies.outcomes(job), grid.axes["activation"] if beside else [None]
    counts = Counter(row["state"] for row in outcomes.values())
    st.caption(f"{len(outcomes):,} of {len(grid):,} runs")
    chart = phase.chart(colouring, varying.title(across), varying.title(up))
    ticks = [[label(name, value) for value in grid.axes[name]] for name in (across, up)]
    for side, column in enumerate(st.columns(len(sides), border=True, gap="xsmall")):
        diagram = phase.Diagram(ticks[0], ticks[1], range(side, len(grid), len(sides)), outcomes)
        heading = f"Where does {label('activation', sides[side])} break?" if beside else ""
        with column:
            clicked = show.panel(
                f"map{side}", chart, diagram, selection=phase.SELECTION, title=heading
            )
        if clicked:
            studies.open_cell(tab, grid, job, int(clicked["cell"]))
    seen = {f"{STATES[s]} ({counts[s]})": VERDICT_COLOURS[s] for s in STATES if counts[s]}
    show.part("key", seen if colouring == "verdict" else phase.SPECIAL)


browser.ticking("map", diagrams, 0.25, lambda: studies.state(job))
