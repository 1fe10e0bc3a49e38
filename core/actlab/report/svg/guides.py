"""Draws the axes and the legends, which Vega-Lite calls guides."""

import itertools
from typing import Any

from actlab.charts.colours import INK
from actlab.report.svg.elements import FONT_SIZE, LETTER_WIDTH, LINE_HEIGHT, element, text_element
from actlab.report.svg.plot_area import COLOUR_CHANNELS, RIGHT_MARGIN, PlotArea
from actlab.report.svg.scales import ChannelScale

SWATCH_SIZE = 9  # pixels: the side of a legend's square, and the thickness of its colour bar
SWATCH_TO_LABEL = 12  # pixels from a square's left edge to its label

# A report holds many charts, and each gradient needs an id that is unique in the page.
_gradient_ids = itertools.count()


def draw_axes(plot: PlotArea) -> list[str]:
    x_title_y = plot.height + plot.x_labels_height + LINE_HEIGHT - 2
    x_title = text_element(plot.axis_title("x"), plot.width / 2, x_title_y)
    # The rotation turns the coordinates too, so here x runs up the page and y runs across it.
    y_title = text_element(
        plot.axis_title("y"),
        x=-plot.height / 2,
        y=FONT_SIZE - plot.left_margin,
        transform="rotate(-90)",
    )
    return [*_y_labels_and_grid(plot), *_x_labels(plot), x_title, y_title]


def _y_labels_and_grid(plot: PlotArea) -> list[str]:
    positions = [plot.position("y", tick.share) for tick in plot.y_ticks]
    half_heights = [FONT_SIZE / 2] * len(positions)
    parts = []
    for index in _without_overlap(positions, half_heights):
        y = positions[index]
        parts.append(text_element(plot.y_ticks[index].label, -5, y + 4, anchor="end"))
        grid_by_default = not plot.scales["y"].discrete
        if plot.guide("y", "axis").get("grid", grid_by_default):
            parts.append(element("line", x2=plot.width, y1=y, y2=y, stroke=INK, opacity=0.25))
    return parts


def _x_labels(plot: PlotArea) -> list[str]:
    positions = [plot.position("x", tick.share) for tick in plot.x_ticks]
    if plot.has_slanted_labels:
        half_widths = [8.0] * len(positions)
    else:
        half_widths = [LETTER_WIDTH * len(tick.label) / 2 + 3 for tick in plot.x_ticks]
    y = plot.height + LINE_HEIGHT - 2
    parts = []
    for index in _without_overlap(positions, half_widths):
        x, label = positions[index], plot.x_ticks[index].label
        if plot.has_slanted_labels:
            rotation = f"rotate(-35 {x:.0f} {plot.height + LINE_HEIGHT})"
            parts.append(text_element(label, x, y, anchor="end", transform=rotation))
        else:
            parts.append(text_element(label, x, y))
    return parts


def _without_overlap(positions: list[float], half_sizes: list[float]) -> list[int]:
    """Returns the indices of the labels that do not run into the last one that was kept."""
    kept: list[int] = []
    for index, position in enumerate(positions):
        if kept:
            distance = abs(position - positions[kept[-1]])
            if distance < half_sizes[index] + half_sizes[kept[-1]]:
                continue
        kept.append(index)
    return kept


class Legends:
    """Draws a chart's legends under its x axis, from left to right, wrapping as text does."""

    def __init__(self, plot: PlotArea) -> None:
        self.parts: list[str] = []
        self._plot_width = plot.width
        # This is where the next entry goes.
        self._x = 0.0
        title_height = LINE_HEIGHT if plot.axis_title("x") else 0
        self._y = plot.height + plot.x_labels_height + title_height + 8

        for channel in COLOUR_CHANNELS:
            legend = plot.guide(channel, "legend")
            if not legend:
                continue
            if plot.scales[channel].discrete:
                self._add_swatches(plot.scales[channel], legend)
            else:
                self._add_colour_bar(plot.scales[channel], legend)

    @property
    def bottom(self) -> float:
        """The y at which the drawing ends."""
        if not self.parts:
            return self._y
        return self._y + 1.6 * LINE_HEIGHT

    def _add_colour_bar(self, scale: ChannelScale, legend: dict[str, Any]) -> None:
        length = self._plot_width - 45  # This leaves room for the swatch that stands for zero.
        colours = scale.options["range"]
        stops = [
            element("stop", offset=index / (len(colours) - 1), stop_color=colour)
            for index, colour in enumerate(colours)
        ]
        gradient_id = f"ramp{next(_gradient_ids)}"
        self.parts.append(element("linearGradient", "".join(stops), id=gradient_id))
        fill = f"url(#{gradient_id})"
        self.parts.append(element("rect", y=self._y, width=length, height=SWATCH_SIZE, fill=fill))
        for tick in scale.ticks(legend):
            self.parts.append(text_element(tick.label, tick.share * length, self._y + 21))
        self._x += length + 22

    def _add_swatches(self, scale: ChannelScale, legend: dict[str, Any]) -> None:
        title = legend.get("title")
        if title:
            self.parts.append(text_element(title, self._x, self._y + SWATCH_SIZE, anchor="start"))
            self._x += LETTER_WIDTH * len(title) + 4
        for value, tick in zip(scale.domain, scale.ticks(legend), strict=True):
            self._add_swatch(scale.colour(value), tick.label)

    def _add_swatch(self, colour: str, label: str) -> None:
        label_width = LETTER_WIDTH * len(label)
        overflows = self._x + SWATCH_TO_LABEL + label_width > self._plot_width + RIGHT_MARGIN
        if overflows and self._x > 0:
            self._x = 0.0
            self._y += LINE_HEIGHT
        x, y = self._x, self._y
        self.parts += [
            element("rect", x=x, y=y, width=SWATCH_SIZE, height=SWATCH_SIZE, fill=colour),
            text_element(label, x + SWATCH_TO_LABEL, y + SWATCH_SIZE, anchor="start"),
        ]
        self._x += SWATCH_TO_LABEL + 8 + label_width
