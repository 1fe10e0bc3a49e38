"""Compare's stress test: which activation breaks under which condition."""

from functools import partial

from streamlit.delta_generator import DeltaGenerator

from actlab.jobs.client import Job
from actlab.report import html
from actlab.report.stress import FORMATS, Stress
from actlab.settings.grid import parse_values
from actlab.settings.stress import DEFAULT_ACTIVATIONS, SEEDS, StressGrid
from ui.common import browser, exports, link, show, sidebar, studies, varying
from ui.common.tab import Tab

EXPORT_LABELS = {".html": "Report (HTML)", ".csv": "Table (CSV)", ".json": "Results (JSON)"}


def page(tab: Tab, toolbar: DeltaGenerator, settings_error: str | None) -> None:
    with toolbar:
        activations = varying.values(
            tab, "activations", "activation", ", ".join(DEFAULT_ACTIVATIONS), heading="Activations"
        )
        seeds = varying.seed_count(tab, "stress_seeds", default=SEEDS)
    error_message = settings_error or studies.error_message(tab.jobs.get("stress"))
    sidebar.draw(tab, error_message, varied=["activation", "init"])
    link.write(tab.experiment, view="stress", activations=activations, stress_seeds=seeds)

    with studies.stop_on_bad_input(tab, "stress"):
        grid = StressGrid(tab.experiment, parse_values("activation", activations), seeds)
    job = _ensure_job(tab, grid, seeds)
    title = _results(grid, job).title
    with toolbar:
        _export_menu(title, grid, job)

    studies.show_errors(tab, job)
    note = f"{title}. Click a cell to watch it in the Lab."
    show.title("stress", "Which activation breaks where?", note)
    browser.ticking(
        "stress",
        draw=lambda: _table(tab, grid, job),
        seconds=studies.REDRAW_SECONDS,
        live_state=lambda: studies.live_state(job),
    )


def _ensure_job(tab: Tab, grid: StressGrid, seeds: int) -> Job:
    # The seed is varied, but its value is still needed: the seeds count up from it.
    experiment = studies.fixed_settings(grid) | {"seed": grid.base.seed}
    arguments = {"experiment": experiment, "activations": grid.axes["activation"], "seeds": seeds}
    return tab.ensure_job("stress", arguments)


def _results(grid: StressGrid, job: Job) -> Stress:
    return Stress(grid, studies.outcomes(job))


def _table(tab: Tab, grid: StressGrid, job: Job) -> None:
    clickable = True
    position = browser.clickable_html("stress", html.part("stress", _results(grid, job), clickable))
    if position:
        studies.open_cell(tab, grid, job, int(position))


def _export_menu(title: str, grid: StressGrid, job: Job) -> None:
    def build(suffix: str) -> bytes:
        return FORMATS[suffix](_results(grid, job))

    with exports.popover():
        for suffix, label in EXPORT_LABELS.items():
            exports.download_button(label, title, suffix, partial(build, suffix))
