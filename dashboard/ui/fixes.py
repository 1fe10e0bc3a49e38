"""Trying fixes from the Lab, and the before and after of one that was applied."""

from dataclasses import replace

import streamlit as st

from actlab.charts import comparison, units
from actlab.charts.chart import View
from actlab.diagnose import STATES
from actlab.report import html, tables
from actlab.run import Run
from actlab.store.format import Fix
from ui import browser, show
from ui.lab import Lab

LOSS = replace(comparison.chart("loss", by_layer=False), height=130)


def button(lab: Lab) -> None:
    ready = lab.current and not lab.active
    help = "Trains small changes of settings on three seeds, beside an unchanged control."
    st.button(
        "Try fixes",
        icon=":material/build:",
        type="primary" if ready and lab.run and lab.run.state != "healthy" else "secondary",
        help=help if ready else f"{help} Ready when the run has ended.",
        disabled=not ready,
        on_click=lab.try_fixes,
    )


def training(lab: Lab) -> bool:
    return (job := lab.tab.jobs.get("fixes")) is not None and job.live


def panel(lab: Lab) -> None:
    if lab.tried and lab.applied and lab.run and lab.current:
        _before_and_after(lab.tried, lab.run, lab.applied)
    if tried := lab.tried:
        with st.container(border=True, gap="xsmall"):
            browser.ticking("fixes", lambda: _trials(lab, tried), 0.5, lambda: training(lab))


def _trials(lab: Lab, tried: Run) -> None:
    job, live = lab.tab.jobs.get("fixes"), training(lab)
    lab.poll()
    if live:
        note = "Training the changes, and the best on three seeds…"
    elif (job and job.error) or not tried.fixes:
        note = (
            f"{(job and job.error) or 'The trials were cut short.'} Press Try fixes to start again."
        )
    else:
        note = tables.conclusion(tried.fixes)
    show.part("title", "fixes", "Which fix works?", note)
    applied = lab.applied.label if lab.applied else None
    table = html.part("fixes", tables.fixes(tried.fixes), tried.fixes, applied)
    if label := browser.picked("fixes", table):
        for fix in (fix for fix in tried.fixes if fix.label == label):
            lab.apply(fix)
        st.rerun()


def _before_and_after(before: Run, after: Run, fix: Fix) -> None:
    pair = {"Before": before, "After": after}
    *sides, change = st.columns(3, border=True, gap="xsmall")
    for side, (when, run) in zip(sides, pair.items(), strict=True):
        with side:
            show.part("title", when, f"{when}: {STATES[run.state]}", tables.progress(run))
            show.chart(when, units.NARROW_UNIT_MAP, View(run.recording))
    with change:
        show.part("title", "change", fix.label, "The same change in PyTorch:")
        st.code(fix.code, language="python", wrap_lines=True)
        compared = comparison.Compared({when: [run.recording] for when, run in pair.items()})
        show.part("key", compared.key())
        show.chart("before_after", LOSS, compared)
