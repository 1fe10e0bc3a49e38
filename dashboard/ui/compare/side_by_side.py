"""Compare's second view: the values of any one setting, training side by side."""

import shutil
import weakref
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from actlab.charts import comparison
from actlab.errors import InputError
from actlab.jobs.client import Job
from actlab.report import export, html, scorecard
from actlab.run import Run
from actlab.settings.activations import ACTIVATIONS
from actlab.settings.grid import MAX_COMPARED, Grid, parse_values, usual_values
from actlab.settings.labels import label
from actlab.settings.schedule import COMPARED_FRAMES, frame_steps
from actlab.settings.stress import DEFAULT_ACTIVATIONS
from actlab.store import home
from ui.common import browser, exports, link, scrubber, show, sidebar, studies, varying
from ui.common.tab import Tab

MOST_VALUES = len(ACTIVATIONS)  # so that all of them can be compared
DEFAULT_VALUE_COUNT = 6  # of a numeric setting
CHARTS_IN_FIRST_ROW = 3
SCORECARD_SECONDS = 0.9  # between redraws
ALONG = {"layer": "By layer", "time": "Over time"}
AUTO_STEP = "Auto"


@dataclass(frozen=True)
class SideBySideChoices:
    """What the controls say. The fields are named as in the page's link."""

    step: int | None  # that the by-layer charts show; None lets each chart choose
    vary: str  # the setting that is compared
    values: str
    seeds: int  # how many each value is trained on
    fair: bool  # whether each activation gets the initialisation that suits it
    along: str  # a key of ALONG: what the charts have on their horizontal axis


def page(tab: Tab, top_toolbar: DeltaGenerator, settings_error: str | None) -> None:
    toolbar = st.container(horizontal=True, vertical_alignment="center")
    choices = _choose(tab, top_toolbar, toolbar)
    error_message = settings_error or studies.error_message(tab.jobs.get("compare"))
    sidebar.draw(tab, error_message, [choices.vary, "init"] if choices.fair else [choices.vary])
    link.write(tab.experiment, view="side", **asdict(choices))

    with studies.stop_on_bad_input(tab, "compare"):
        grid = _make_grid(tab, choices)
    job = _ensure_job(tab, grid)
    with toolbar:
        _open_in_lab_box(tab, choices, grid, job)
        _export_menu(choices, grid, job)

    studies.show_errors(tab, job)
    live_state = partial(studies.live_state, job)
    draw_charts = partial(_charts, choices, grid, job)
    browser.ticking("charts", draw_charts, studies.REDRAW_SECONDS, live_state)
    with st.container(border=True):
        draw_scorecard = partial(_scorecard, choices, grid, job)
        browser.ticking("scorecard", draw_scorecard, SCORECARD_SECONDS, live_state)


def _choose(tab: Tab, top_toolbar: DeltaGenerator, toolbar: DeltaGenerator) -> SideBySideChoices:
    """Draw the controls in their two rows, and return their values."""
    with top_toolbar:
        setting = varying.setting(tab, "vary", "Compare", default="activation")
        if setting == "activation":
            default_values = ", ".join(DEFAULT_ACTIVATIONS)
        else:
            default_values = usual_values(setting, DEFAULT_VALUE_COUNT)
        values = varying.values(tab, "values", setting, default_values)
        seeds = varying.seed_count(
            tab,
            "seeds",
            default=1,
            help="With several, lines are medians and bands run from least to most.",
            disabled=setting == "seed",
        )
    with toolbar:
        fair = varying.own_init(tab, disabled=setting != "activation")
        along = varying.switch(tab, "along", "Along", ALONG)
        step = None
        with scrubber.space(key="step"):
            if along == "layer" and setting != "steps":  # runs of different lengths share no steps
                step = _step_slider(tab)
    return SideBySideChoices(
        step=step, vary=setting, values=values, seeds=seeds, fair=fair, along=along
    )


def _step_slider(tab: Tab) -> int | None:
    def option_label(text: str) -> str:
        return "Auto step" if text == AUTO_STEP else f"Step {int(text):,}"

    steps = frame_steps(tab.experiment.steps, COMPARED_FRAMES)
    options = [AUTO_STEP, *map(str, steps)]
    previous = tab.choices.get("step", AUTO_STEP)
    chosen = st.select_slider(
        "Step of the by-layer charts",
        options=options,
        value=previous if previous in options else AUTO_STEP,
        format_func=option_label,
        key=tab.key(f"step_{steps[-1]}"),
        label_visibility="collapsed",
    )
    varying.remember(tab, "step", chosen)
    return None if chosen == AUTO_STEP else int(chosen)


def _make_grid(tab: Tab, choices: SideBySideChoices) -> Grid:
    values = parse_values(choices.vary, choices.values)
    if len(values) > MOST_VALUES:
        raise InputError(f"{choices.vary}: compare up to {MOST_VALUES} values, not {len(values)}.")
    axes: dict[str, Any] = {choices.vary: values}
    if choices.vary != "seed":
        first_seed = tab.experiment.seed
        axes["seed"] = range(first_seed, first_seed + choices.seeds)
    return studies.make_grid(tab, axes, most_runs=MAX_COMPARED, own_init=choices.fair)


def _ensure_job(tab: Tab, grid: Grid) -> Job:
    parent = home.new_folder("lab")
    folders = [parent / str(position) for position in range(len(grid))]
    job = tab.ensure_job("compare", studies.job_arguments(grid), folders=folders)
    is_new_job = job.folders is folders
    if is_new_job:  # its runs are thrown away with it
        weakref.finalize(job, shutil.rmtree, parent, ignore_errors=True)
    return job


def _runs_by_value(setting: str, grid: Grid, job: Job) -> dict[str, list[Run]]:
    """Return the runs that have begun, by the label of their value. A group may still be empty."""
    refused = studies.outcomes(job)  # this kind of job reports no other cells
    groups: dict[str, list[Run]] = {}
    for position, (cell, run) in enumerate(zip(grid.cells(), job.runs(), strict=True)):
        if position in refused:
            continue
        group = groups.setdefault(label(setting, cell[setting]), [])
        if run is not None:
            group.append(run)
    return groups


def _charts(choices: SideBySideChoices, grid: Grid, job: Job) -> None:
    compared = scorecard.compared(_runs_by_value(choices.vary, grid, job), choices.step)
    show.part("key", compared.key())
    measures = list(comparison.QUESTIONS)
    for row in (measures[:CHARTS_IN_FIRST_ROW], measures[CHARTS_IN_FIRST_ROW:]):
        show.row(compared.charts(row, by_layer=choices.along == "layer"), compared)


def _scorecard(choices: SideBySideChoices, grid: Grid, job: Job) -> None:
    groups = _runs_by_value(choices.vary, grid, job)
    if not job.live:
        note = f"{scorecard.progress(groups)} Runs with the same seed see the same batches."
    elif any(groups.values()):
        note = scorecard.progress(groups)
    else:
        note = "Starting."
    show.title("scorecard", "Which has which problem?", note)
    show.part("table", scorecard.scorecard(groups))


def _open_in_lab_box(tab: Tab, choices: SideBySideChoices, grid: Grid, job: Job) -> None:
    names_the_seed = choices.vary != "seed" and choices.seeds > 1
    run_labels = []
    for cell in grid.cells():
        run_label = label(choices.vary, cell[choices.vary])
        if names_the_seed:
            run_label += f", seed {cell['seed']}"
        run_labels.append(run_label)
    position = st.selectbox(
        "Open in the Lab",
        options=range(len(grid)),
        index=None,
        placeholder="Open in the Lab",
        width=170,
        format_func=run_labels.__getitem__,
        label_visibility="collapsed",
        key=tab.key("open_run"),
    )
    if position is not None:
        studies.open_cell(tab, grid, job, position)


def _export_menu(choices: SideBySideChoices, grid: Grid, job: Job) -> None:
    shared_settings = grid.base.describe(without=grid.varied)
    title = f"{varying.title_of(choices.vary)} compared on {shared_settings}"

    def snapshots() -> dict[str, list[Run]]:
        """Return copies of the runs, which get no new frames while a file is being built."""
        copies = {}
        for value, runs in _runs_by_value(choices.vary, grid, job).items():
            if runs:
                copies[value] = [run.snapshot() for run in runs]
        return copies

    def build_report() -> bytes:
        return html.comparison_page(title, snapshots(), choices.step).encode()

    def build_table() -> bytes:
        return export.comparison_csv(choices.vary, snapshots())

    with exports.popover():
        exports.download_button("Report (HTML)", title, ".html", build_report)
        exports.download_button("Layer table (CSV)", title, ".csv", build_table)
