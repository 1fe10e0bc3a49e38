"""Reports as single HTML files. Charts are SVG: a report has no script, and loads nothing."""

import html
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import vl_convert
from markupsafe import Markup

from actlab.charts import board, colours, comparison, units
from actlab.charts.chart import Chart
from actlab.charts.view import View
from actlab.runs import markup, summary

if TYPE_CHECKING:
    from actlab.runs.run import Run

T = TypeVar("T")

ROW_WIDTH = 1080
LINE = "#858c9740"
THEME: dict[str, Any] = {
    "font": "Helvetica, Arial, sans-serif",
    "background": "transparent",
    "view": {"stroke": None},
    "axis": {
        "gridColor": LINE,
        "domainColor": LINE,
        "tickColor": LINE,
        "titleFontWeight": 400,
        "labelColor": colours.INK,
        "titleColor": colours.INK,
    },
    "legend": {"labelColor": colours.INK, "titleColor": colours.INK, "titleFontWeight": 400},
}
_serial = itertools.count()


def svg(chart: Chart[T], subject: T, width: int) -> Markup:
    spec: dict[str, Any] = chart.whole(subject) | {
        "width": width,
        "autosize": {"type": "fit", "contains": "padding"},
    }
    drawn = vl_convert.vegalite_to_svg(
        spec | {"config": spec["config"] | THEME}, allowed_base_urls=[]
    )
    # Ids must differ between the charts of one page.
    return Markup(re.sub(r'(id="|"url\(#)(?=gradient|clip)', rf"\1c{next(_serial)}-", drawn))


def _panels(rows: Sequence[Mapping[str, Chart[T]]], subject: T) -> list[list[dict[str, Any]]]:
    return [
        [
            {"name": name, "chart": chart, "svg": svg(chart, subject, ROW_WIDTH // len(row) - 30)}
            for name, chart in row.items()
        ]
        for row in rows
    ]


def page(run: "Run") -> str:
    view, rows = View(run.recording), []
    if run.recording.frames:
        first = [board.FIRST_ROW, {"units": units.UNIT_MAP}] if view.numbers.size else []
        rows = _panels(first + board.later_rows(view), view)
    template = markup.templates().get_template("run.html")
    return template.render(run=run, rows=rows, summary=summary)


def embedded(run: "Run") -> str:
    """The report for a notebook, in a frame that keeps its styles to itself."""
    style = "width: 100%; height: 860px; border: 0"
    return f'<iframe title="Run" style="{style}" srcdoc="{html.escape(page(run))}"></iframe>'


def comparison_page(title: str, groups: Mapping[str, Sequence["Run"]]) -> str:
    recordings = {label: [run.recording for run in runs] for label, runs in groups.items()}
    measures = list(comparison.MEASURES)
    rows = [
        {f"{name}-{by_layer}": comparison.chart(name, by_layer=by_layer) for name in names}
        for names, by_layer in ((measures[:4], True), (measures[:3], False), (measures[3:], False))
    ]
    template = markup.templates().get_template("comparison.html")
    return template.render(
        title=title,
        key=comparison.palette(list(groups)),
        scorecard=summary.scorecard(groups),
        rows=_panels(rows, recordings),
    )
