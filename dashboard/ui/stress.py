"""Compare's stress test: who breaks where."""

from functools import partial

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from actlab.report import html
from actlab.report.stress import FORMATS, Stress
from actlab.settings.grid import parse_values
from actlab.settings.stress import ACTIVATIONS, SEEDS, StressGrid
from ui import browser, exports, link, settings, show, studies, varying
from ui.tab import Tab

KINDS = {".html": "Report (HTML)", ".csv": "Table (CSV)", ".json": "Results (JSON)"}


def page(tab: Tab, toolbar: DeltaGenerator, fault: str | None) -> None:
    with toolbar:
        text = varying.values(
            tab, "activations", "activation", ", ".join(ACTIVATIONS), "Activations"
        )
        seeds = varying.choice(tab, "stress_seeds", "Seeds", range(1, 11), SEEDS, width=80)
    settings.sidebar(tab, fault or studies.trouble(tab.jobs.get("stress")), ["activation", "init"])
    link.write(tab.experiment, view="stress", activations=text, stress_seeds=seeds)

    with studies.or_refused(tab, "stress"):
        grid = StressGrid(tab.experiment, parse_values("activation", text), seeds)
    chosen = {"activations": grid.axes["activation"], "seeds": seeds}
    shared = studies.shared_settings(grid) | {"seed": grid.base.seed}
    job = tab.follow("stress", {"experiment": shared, **chosen})

    def found() -> Stress:
        return Stress(grid, studies.outcomes(job))

    def make(suffix: str) -> bytes:
        return FORMATS[suffix](found())

    def table() -> None:
        if index := browser.picked("stress", html.part("stress", found(), True)):
            studies.open_cell(tab, grid, job, int(index))

    with toolbar, st.popover("Export", icon=":material/download:"):
        for suffix, label in KINDS.items():
            exports.download(label, found().title, suffix, partial(make, suffix))
    studies.show_trouble(tab, job)
    note = f"{found().title}. Click a cell to watch it in the Lab."
    show.part("title", "stress", "Which activation breaks where?", note)
    browser.ticking("stress", table, 0.25, lambda: studies.state(job))
