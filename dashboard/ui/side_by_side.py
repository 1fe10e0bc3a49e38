"""Compare's second view: the values of any one setting, training side by side."""

import shutil
import weakref

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from actlab.charts import comparison
from actlab.errors import InputError
from actlab.jobs.client import Job
from actlab.report import export, html, scorecard
from actlab.run import Run
from actlab.settings.grid import MAX_COMPARED, Grid, parse_values, usual
from actlab.settings.labels import label
from actlab.settings.schedule import COMPARED_FRAMES, frame_steps
from actlab.settings.stress import ACTIVATIONS
from actlab.store import home
from ui import browser, exports, link, settings, show, studies, varying
from ui.tab import Tab

MOST_VALUES = 14
ALONG = {"layer": "By layer", "time": "Over time"}


def page(tab: Tab, toolbar: DeltaGenerator, fault: str | None) -> None:
    with toolbar:
        name = varying.setting(tab, "vary", "Compare", "activation")
        default = ", ".join(ACTIVATIONS) if name == "activation" else usual(name, 6)
        text = varying.values(tab, "values", name, default)
        help = "With several, lines are medians and bands run from least to most."
        seeds = varying.choice(
            tab, "seeds", "Seeds", range(1, 11), 1, width=80, help=help, disabled=name == "seed"
        )
    toolbar = st.container(horizontal=True, vertical_alignment="center")
    with toolbar:
        fair = varying.fair(tab, disabled=name != "activation")
        along = varying.switch(tab, "along", "Along", ALONG)
        with st.container(height=54, border=False, vertical_alignment="center", key="step"):
            timed = along == "time" or name == "steps"
            step = (
                None
                if timed
                else varying.step(tab, frame_steps(tab.experiment.steps, COMPARED_FRAMES))
            )
    fault = fault or studies.trouble(tab.jobs.get("compare"))
    settings.sidebar(tab, fault, [name, "init"] if fair else [name])
    chosen = {"vary": name, "values": text, "seeds": seeds, "fair": fair, "along": along}
    link.write(tab.experiment, view="side", step=step, **chosen)

    with studies.or_refused(tab, "compare"):
        grid = _grid(tab, name, parse_values(name, text), seeds, fair)
    job = _follow(tab, grid)
    with toolbar:
        _open_in_lab(tab, grid, job)
        _export(grid, job, step)
    studies.show_trouble(tab, job)

    def charts() -> None:
        compared, measures = (
            scorecard.compared(_groups(grid, job), step),
            list(comparison.QUESTIONS),
        )
        show.part("key", compared.key())
        for row in (measures[:3], measures[3:]):
            show.row(compared.charts(row, by_layer=along == "layer"), compared)

    def table() -> None:
        groups = _groups(grid, job)
        note = "Starting." if job.live and not any(groups.values()) else scorecard.progress(groups)
        note += " Runs with the same seed see the same batches." * (not job.live)
        show.part("title", "scorecard", "Which has which problem?", note)
        show.part("table", scorecard.scorecard(groups))

    browser.ticking("charts", charts, 0.25, lambda: studies.state(job))
    with st.container(border=True):
        browser.ticking("scorecard", table, 0.9, lambda: studies.state(job))


def _grid(tab: Tab, name: str, values: list, seeds: int, fair: bool) -> Grid:
    if len(values) > MOST_VALUES:
        raise InputError(f"{name}: compare up to {MOST_VALUES} values, not {len(values)}.")
    first = tab.experiment.seed
    repeats = {} if name == "seed" else {"seed": range(first, first + seeds)}
    return studies.grid(tab, {name: values, **repeats}, most=MAX_COMPARED, own_init=fair)


def _follow(tab: Tab, grid: Grid) -> Job:
    folder = home.new_folder("lab")
    folders = [folder / str(index) for index in range(len(grid))]
    job = tab.follow("compare", studies.arguments(grid), folders=folders)
    if job.folders is folders:  # its runs are throw-away, and go with the job
        weakref.finalize(job, shutil.rmtree, folder, ignore_errors=True)
    return job


def _groups(grid: Grid, job: Job) -> dict[str, list[Run]]:
    """The runs that have begun, by the label of their value."""
    name, groups = next(iter(grid.axes)), dict[str, list[Run]]()
    for index, (cell, run) in enumerate(zip(grid.cells(), job.runs(), strict=True)):
        if str(index) not in job.results:  # which holds those that are refused
            groups.setdefault(label(name, cell[name]), []).extend([run] if run else [])
    return groups


def _open_in_lab(tab: Tab, grid: Grid, job: Job) -> None:
    name, cells = next(iter(grid.axes)), list(grid.cells())
    seeded = name != "seed" and len(grid.axes["seed"]) > 1
    names = [label(name, cell[name]) + f", seed {cell['seed']}" * seeded for cell in cells]
    chosen = st.selectbox(
        "Open in the Lab", range(len(grid)), index=None, placeholder="Open in the Lab", width=170,
        format_func=names.__getitem__, label_visibility="collapsed", key=tab.key("open_run"),
    )  # fmt: skip
    if chosen is not None:
        studies.open_cell(tab, grid, job, chosen)


def _export(grid: Grid, job: Job, step: int | None) -> None:
    name = next(iter(grid.axes))
    title = f"{varying.title(name)} compared on {grid.base.describe(without=grid.varied)}"

    def frozen() -> dict[str, list[Run]]:
        return {
            own: [run.snapshot() for run in runs]
            for own, runs in _groups(grid, job).items()
            if runs
        }

    def report() -> bytes:
        return html.comparison_page(title, frozen(), step).encode()

    with st.popover("Export", icon=":material/download:"):
        exports.download("Report (HTML)", title, ".html", report)
        exports.download(
            "Layer table (CSV)", title, ".csv", lambda: export.comparison_csv(name, frozen())
        )
