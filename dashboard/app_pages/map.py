"""Map: a phase diagram over two settings."""

from collections import Counter

import streamlit as st

from actlab.charts import phase
from actlab.charts.colours import VERDICT_COLOURS
from actlab.diagnose import VERDICTS
from actlab.errors import InputError
from actlab.runs import export
from actlab.studies import axes
from actlab.studies.grid import Grid
from ui import exports, link, settings, show, varying
from ui.studies import PhaseMap, open_in_lab
from ui.tab import current

MOST_CELLS = 10_000

tab = current()
study = tab.part(PhaseMap)
extras = tab.extras
settings.take_changes(tab)

with st.container(horizontal=True, vertical_alignment="bottom"):
    across = varying.setting(extras, "across", "Across", "lr")
    across_text = varying.values(extras, "across_values", across, axes.usual(across))
    up = varying.setting(extras, "up", "Up", "init_scale")
    up_text = varying.values(extras, "up_values", up, axes.usual(up))
toolbar = st.container(horizontal=True, vertical_alignment="center")
with toolbar:
    colouring = st.segmented_control(
        "Colour by", phase.COLOURINGS, format_func=phase.COLOURINGS.__getitem__, default="verdict",
        required=True, label_visibility="collapsed",
    )  # fmt: skip
    beside = varying.second_activation(extras, disabled="activation" in (across, up))
    fair = varying.fair(extras, disabled=not beside or "init" in (across, up))
settings.sidebar(tab, varied=[across, up, *["init"] * fair])
link.write(
    tab,
    across=across,
    across_values=across_text,
    up=up,
    up_values=up_text,
    beside=beside,
    fair=fair,
)

try:
    if across == up:
        raise InputError("Choose two different settings for the two axes.")
    varied = {up: axes.parse_values(up, up_text), across: axes.parse_values(across, across_text)}
    if beside:
        varied["activation"] = [tab.experiment.activation, beside]
    grid = Grid(tab.without_events(), varied, most=MOST_CELLS, own_init=fair)
    study.follow(grid)
except InputError as error:
    tab.cancel("map")
    study.job = None
    show.problem(error)
    st.stop()

with toolbar:
    if study.live() and not study.cancelled:
        st.button("Cancel", icon=":material/stop:", on_click=tab.cancel, args=("map",))
    elif len(study.poll()) < len(grid):
        again = {"grid": grid, "again": True}
        st.button("Resume", icon=":material/play_arrow:", on_click=study.follow, kwargs=again)
    with st.container(width=110):
        exports.download(
            "Export CSV", "map.csv", "text/csv", lambda: export.table_csv(grid.table(study.poll()))
        )
with st.container():
    if study.job and study.job.error:
        show.problem(study.job.error)


def diagrams() -> None:
    outcomes, sides = study.poll(), grid.axes["activation"] if beside else [None]
    counts = Counter(row["verdict"] for row in outcomes.values())
    st.caption(f"{len(outcomes):,} of {len(grid):,} runs")
    chart = phase.chart(colouring or "verdict", varying.title(across), varying.title(up))
    ticks = [[settings.label(name, value) for value in grid.axes[name]] for name in (across, up)]
    for side, column in enumerate(st.columns(len(sides), border=True, gap="xsmall")):
        diagram = phase.Diagram(ticks[0], ticks[1], range(side, len(grid), len(sides)), outcomes)
        heading = f"Where does {settings.label('activation', sides[side])} break?" if beside else ""
        with column:
            clicked = show.panel(
                f"map{side}", chart, diagram, selection=phase.SELECTION, title=heading
            )
        if clicked:
            open_in_lab(tab, grid.experiment(list(grid.cells())[int(clicked["cell"])]))
    if colouring == "verdict":
        seen = [verdict for verdict in VERDICTS if counts[verdict]]
        show.part("key", {f"{VERDICTS[v]} ({counts[v]})": VERDICT_COLOURS[v] for v in seen})


show.ticking(diagrams, 0.25, study.live)
