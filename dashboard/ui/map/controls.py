"""The Map's two rows of controls, and the grid of runs that they describe."""

from dataclasses import dataclass

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from actlab.charts import phase
from actlab.errors import InputError
from actlab.jobs.client import Job
from actlab.report import export
from actlab.settings.activations import ACTIVATIONS
from actlab.settings.experiment import Experiment
from actlab.settings.grid import DEFAULT_RANGE_COUNT, Grid, parse_values, usual_values
from actlab.settings.labels import label
from ui.common import exports, studies, varying
from ui.common.tab import Tab

MOST_CELLS = 10_000
VALUES_PER_AXIS_FOR_A_TASK = 6  # by default; a task's cell takes a hundred times as long


@dataclass(frozen=True)
class MapChoices:
    """What the controls say. The fields are named as in the page's link."""

    across: str  # the setting on the horizontal axis
    across_values: str
    up: str  # the setting on the vertical axis
    up_values: str
    beside: str  # a second activation, which gets a diagram of its own; empty for none
    fair: bool  # whether each activation gets the initialisation that suits it
    colour: str  # a key of `phase.COLOURINGS`

    @property
    def varied(self) -> list[str]:
        """The settings whose controls in the sidebar have no effect on the map."""
        return [self.across, self.up, "init"] if self.fair else [self.across, self.up]

    def make_grid(self, tab: Tab) -> Grid:
        """Return the runs, row by row. With two activations, they take turns in each cell."""
        if self.across == self.up:
            raise InputError("Choose two different settings for the two axes.")
        axes = {
            self.up: parse_values(self.up, self.up_values),
            self.across: parse_values(self.across, self.across_values),
        }
        if self.beside:
            axes["activation"] = list(dict.fromkeys([tab.experiment.activation, self.beside]))
        return studies.make_grid(tab, axes, most_runs=MOST_CELLS, own_init=self.fair)


def choose(tab: Tab, axes_bar: DeltaGenerator, toolbar: DeltaGenerator) -> MapChoices:
    """Draw the controls in their two rows, and return their values."""
    count = (
        DEFAULT_RANGE_COUNT
        if isinstance(tab.experiment, Experiment)
        else VALUES_PER_AXIS_FOR_A_TASK
    )
    with axes_bar:
        across = varying.setting(tab, "across", "Across", default="lr")
        across_values = varying.values(tab, "across_values", across, usual_values(across, count))
        up = varying.setting(tab, "up", "Up", default="init_scale")
        up_values = varying.values(tab, "up_values", up, usual_values(up, count))
    with toolbar:
        colour = varying.switch(tab, "colour", "Colour by", phase.COLOURINGS)
        beside = _second_activation(tab, disabled="activation" in (across, up))
        fair = varying.own_init(tab, disabled=not beside or "init" in (across, up))
    return MapChoices(
        across=across,
        across_values=across_values,
        up=up,
        up_values=up_values,
        beside=beside,
        fair=fair,
        colour=colour,
    )


def _second_activation(tab: Tab, *, disabled: bool) -> str:
    def option_label(name: str) -> str:
        return f"Beside {label('activation', name)}" if name else "One activation"

    linked = tab.choices.get("beside", "")  # which may be a formula
    chosen = varying.list_box(
        tab,
        "beside",
        "A second activation",
        options=list(dict.fromkeys(["", *ACTIVATIONS, linked])),
        default="",
        format_func=option_label,
        width=180,
        disabled=disabled,
        label_visibility="collapsed",
    )
    return "" if disabled else chosen


def cancel_or_resume_button(tab: Tab, grid: Grid, job: Job) -> None:
    def resume() -> None:
        tab.start_job("map", job.arguments, results=job.results)

    if job.live and not job.cancelled:
        st.button("Cancel", icon=":material/stop:", on_click=lambda: job.tell(cancelled=True))
    elif len(job.results) < len(grid):
        st.button("Resume", icon=":material/play_arrow:", on_click=resume)


def export_button(grid: Grid, job: Job) -> None:
    def build_csv() -> bytes:
        return export.table_csv(grid.table(studies.outcomes(job)))

    title = f"Map of {' '.join(grid.axes)} on {grid.base.describe(without=grid.varied)}"
    with st.container(width=110):
        exports.download_button("Export CSV", title, ".csv", build_csv)
