"""Reports as single HTML files, and the templates that they share with the dashboard.

Charts are SVG: a report has no script, and loads nothing.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from html import escape
from importlib.resources import files
from typing import Any, TypeVar

import jinja2

from actlab.charts import board, comparison, units
from actlab.charts.chart import Chart, View
from actlab.charts.colours import VERDICT_COLOURS
from actlab.diagnose import STATES
from actlab.report import scorecard, selection, tables
from actlab.report.svg import svg
from actlab.settings.labels import label
from actlab.store.record import RunRecord

T = TypeVar("T")

ROW_WIDTH = 1080


def _panels(rows: Sequence[Mapping[str, Chart[T]]], subject: T) -> list[list[dict[str, Any]]]:
    return [
        [
            {
                "name": name,
                "question": chart.question,
                "note": chart.note_for(subject),
                "svg": svg(chart, subject, ROW_WIDTH // len(row) - 30),
            }
            for name, chart in row.items()
        ]
        for row in rows
    ]


def page(run: RunRecord) -> str:
    recording, some = selection.drawn(run)
    view, rows = View(recording), []
    if run.recording.frames:
        names = board.leading(run.recording.setup, run.diagnosis)
        first = [board.first_row(view, names), {"units": units.UNIT_MAP}] if names else []
        rows = _panels(first + board.later_rows(view, names), view)
    template = templates().get_template("run.html")
    return template.render(run=run, rows=rows, tables=tables, some=some)


def embedded(report: str) -> str:
    """For a notebook, in a frame that keeps its styles to itself."""
    style = "width: 100%; height: 860px; border: 0"
    return f'<iframe title="Report" style="{style}" srcdoc="{escape(report)}"></iframe>'


def comparison_page(title: str, groups: scorecard.Groups, step: int | None = None) -> str:
    compared, measures = scorecard.compared(groups, step), list(comparison.QUESTIONS)
    rows = [
        compared.charts(names, by_layer=by_layer)
        for names, by_layer in ((measures[:4], True), (measures[:3], False), (measures[3:], False))
    ]
    described = [
        [label, runs[0].experiment.describe(["seed"]) if runs[0].experiment else runs[0].name]
        for label, runs in groups.items()
    ]
    template = templates().get_template("comparison.html")
    return template.render(
        title=title,
        progress=scorecard.progress(groups),
        key=compared.key(),
        scorecard=scorecard.scorecard(groups),
        settings=tables.Table(["Run", "Settings"], described),
        rows=_panels(rows, compared),
    )


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals |= {"states": STATES, "verdict_colours": VERDICT_COLOURS, "label": label}
    return environment


def part(name: str, *arguments: object) -> str:
    """One of the macros in templates/parts.html."""
    return str(getattr(templates().get_template("parts.html").module, name)(*arguments))


def styles() -> str:
    return files(__package__).joinpath("templates/parts.css").read_text("utf-8")
