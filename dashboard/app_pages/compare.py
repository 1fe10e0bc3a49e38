"""Compare: activations, or the values of any one setting, training side by side."""

import streamlit as st

from actlab.charts import comparison
from actlab.errors import InputError
from actlab.runs import export, summary
from actlab.runs.run import Run
from actlab.studies import axes
from actlab.studies.grid import MAX_COMPARED, Grid
from ui import exports, link, settings, show, varying
from ui.studies import Comparison, open_in_lab
from ui.tab import current

MOST_VALUES = 14
USUAL_ACTIVATIONS = "relu, sigmoid, tanh, leaky_relu, swish, step"

tab = current()
study = tab.part(Comparison)
extras = tab.extras
settings.take_changes(tab)

with st.container(horizontal=True, vertical_alignment="bottom"):
    name = varying.setting(extras, "vary", "Compare", "activation")
    usual = USUAL_ACTIVATIONS if name == "activation" else axes.usual(name, 6)
    text = varying.values(extras, "values", name, usual)
    help = "With several, lines are medians and bands run from least to most."
    seeds = varying.choice(
        extras, "seeds", "Seeds", range(1, 11), 1, width=80, help=help, disabled=name == "seed"
    )
    fair = varying.fair(extras, disabled=name != "activation")
settings.sidebar(tab, varied=[name, "init"] if fair else [name])
link.write(tab, vary=name, values=text, seeds=seeds, fair=fair)

try:
    values = axes.parse_values(name, text)
    if len(values) > MOST_VALUES:
        raise InputError(f"{name}: compare up to {MOST_VALUES} values, not {len(values)}.")
    repeats = (
        {} if name == "seed" else {"seed": range(tab.experiment.seed, tab.experiment.seed + seeds)}
    )
    grid = Grid(tab.without_events(), {name: values, **repeats}, most=MAX_COMPARED, own_init=fair)
    study.follow(grid)
except InputError as error:
    tab.cancel("compare")
    study.job = None
    show.problem(error)
    st.stop()
labels = [settings.label(name, value) for value in grid.axes[name]]
run_names = [
    settings.label(name, cell[name]) + (f", seed {cell['seed']}" if len(grid) > len(labels) else "")
    for cell in grid.cells()
]


def groups() -> dict[str, list[Run]]:
    runs, each = study.poll(), len(grid) // len(labels)
    return {label: runs[index * each : (index + 1) * each] for index, label in enumerate(labels)}


def frozen() -> dict[str, list[Run]]:
    return {label: [exports.snapshot(run) for run in runs] for label, runs in groups().items()}


def report() -> bytes:
    from actlab.runs.report import comparison_page

    heading = f"{varying.title(name)} compared on {tab.experiment.describe()}"
    return comparison_page(heading, frozen()).encode()


def charts() -> None:
    recordings = {label: [run.recording for run in runs] for label, runs in groups().items()}
    drawn = {m: comparison.chart(m, by_layer=along == "By layer") for m in comparison.MEASURES}
    for measures in (list(drawn)[:3], list(drawn)[3:]):
        show.row({measure: drawn[measure] for measure in measures}, recordings)


def scorecard() -> None:
    runs = [run for run in study.poll() if run.recording.frames]
    running = [run.recording.frames[-1].step for run in runs if run.status == "running"]
    note = "Runs with the same seed see the same batches."
    if study.live():
        note = f"Training: step {min(running, default=0):,}."
    show.part("title", "scorecard", "Which has which problem?", note)
    show.part("scorecard", summary.scorecard(groups()))


with st.container(horizontal=True, vertical_alignment="center"):
    show.part("key", comparison.palette(labels))
    along = st.segmented_control(
        "Along", ["By layer", "Over time"], default="By layer", required=True,
        label_visibility="collapsed",
    )  # fmt: skip
    chosen = st.selectbox(
        "Open in the Lab", range(len(grid)), index=None, placeholder="Open in the Lab", width=190,
        format_func=run_names.__getitem__, label_visibility="collapsed",
    )  # fmt: skip
    with st.popover("Export", icon=":material/download:"):
        exports.download("Report (HTML)", "comparison.html", "text/html", report)
        exports.download(
            "Layer table (CSV)", "comparison.csv", "text/csv",
            lambda: export.comparison_csv(name, frozen()),
        )  # fmt: skip
if chosen is not None:
    open_in_lab(tab, list(grid)[chosen])

with st.container():
    if study.job and study.job.ended and (study.job.error or study.cancelled):
        show.problem(study.job.error or "Training stopped when this tab lost its connection.")
        st.button("Train again", on_click=study.follow, args=(grid,), kwargs={"again": True})
with st.container():
    show.ticking(charts, 0.25, study.live)
with st.container(border=True):
    show.ticking(scorecard, 0.9, study.live)
