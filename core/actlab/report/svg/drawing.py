"""Puts a chart's axes, marks and legends together as one SVG element."""

from collections.abc import Iterator
from typing import Any

from markupsafe import Markup

from actlab.charts.chart import Chart, Subject
from actlab.charts.colours import INK
from actlab.report.svg.elements import FONT_SIZE, element
from actlab.report.svg.guides import Legends, draw_axes
from actlab.report.svg.marks import draw_marks
from actlab.report.svg.plot_area import MarkLayer, PlotArea, TableRow

TOP_MARGIN = 14  # pixels above the plot area
BOTTOM_MARGIN = 2  # pixels under the legends


def draw(chart: Chart[Subject], subject: Subject, width: int) -> Markup:
    """Returns the chart of this subject as an `<svg>` element, `width` pixels wide."""
    tables = {name: table.to_pylist() for name, table in chart.tables(subject).items()}
    layers = list(_flatten(chart.spec(), tables))
    plot = PlotArea(layers, width, chart.height)

    parts = draw_axes(plot)
    for layer in layers:
        parts.append(element("g", "".join(draw_marks(plot, layer))))
    legends = Legends(plot)
    parts += legends.parts

    height = legends.bottom + (TOP_MARGIN + BOTTOM_MARGIN)
    box = f"{-plot.left_margin:.0f} {-TOP_MARGIN} {width} {height:.0f}"
    svg = element("svg", "".join(parts), viewBox=box, font_size=FONT_SIZE, fill=INK, role="img")
    return Markup(svg)


def _flatten(
    spec: dict[str, Any], tables: dict[str, list[TableRow]], parent_table: str = ""
) -> Iterator[MarkLayer]:
    """Yields a spec's nested layers from the bottom up. One without a table reads its parent's."""
    table = spec.get("data", {}).get("name", parent_table)
    if "mark" in spec:
        yield MarkLayer(mark=spec["mark"], encoding=spec.get("encoding", {}), rows=tables[table])
    for child in spec.get("layer", ()):
        yield from _flatten(child, tables, table)
