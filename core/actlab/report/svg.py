"""Draws a chart's spec as SVG, so that a report needs no JavaScript to make or to read.

It knows the part of Vega-Lite that the reports' charts use, and fails on any other mark.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from markupsafe import Markup, escape

from actlab.charts.chart import Chart
from actlab.charts.colours import INK
from actlab.report.scales import Scale

T = TypeVar("T")
Row = dict[str, Any]

FONT, LETTER, LINE = 11, 5.8, 14  # pixels: the font's size, a letter's width, and a line's height
ANCHORS = {"left": "start", "right": "end"}
BASELINES = {"top": 0.8, "bottom": -0.1}  # how far down to move a text, in its size
_ids = itertools.count()


class Layer(NamedTuple):
    """One mark, with its channels and its data."""

    mark: dict[str, Any]
    encoding: dict[str, Any]
    rows: list[Row]


def svg(chart: Chart[T], subject: T, width: int) -> Markup:
    tables = {name: table.to_pylist() for name, table in chart.tables(subject).items()}
    return Markup(_Drawing(list(_layers(chart.spec(), tables)), width, chart.height).svg())


def _layers(spec: dict[str, Any], tables: dict[str, list[Row]], table: str = "") -> Iterator[Layer]:
    table = spec.get("data", {}).get("name", table)
    if "mark" in spec:
        yield Layer(spec["mark"], spec.get("encoding", {}), tables[table])
    for part in spec.get("layer", ()):
        yield from _layers(part, tables, table)


def _tag(name: str, content: str = "", /, **attributes: Any) -> str:
    """`content` is SVG already."""
    texts = {k: f"{v:.1f}" if isinstance(v, float) and v > 1 else v for k, v in attributes.items()}
    given = (f' {k.replace("_", "-")}="{escape(v)}"' for k, v in texts.items() if v is not None)
    return f"<{name}{''.join(given)}>{content}</{name}>"


def _text(text: str, x: float, y: float, anchor: str = "middle", **more: Any) -> str:
    return _tag("text", str(escape(text)), x=x, y=y, text_anchor=anchor, **more)


def _apart(ticks: list[tuple[float, str]], room: list[float]) -> list[tuple[float, str]]:
    """Those that do not run into the last that was kept. Each needs `room` on either side."""
    kept: list[int] = []
    for index, (place, _) in enumerate(ticks):
        if not kept or abs(place - ticks[kept[-1]][0]) >= room[index] + room[kept[-1]]:
            kept.append(index)
    return [ticks[index] for index in kept]


class _Drawing:
    """The plot lies at the origin, with axes to its left and under it, and the legends below."""

    def __init__(self, layers: list[Layer], width: int, height: int) -> None:
        self.layers, self.full_width = layers, width
        self.scales = {c: scale for c in ("x", "y", "color", "fill") if (scale := self._scale(c))}
        self.ticks = {
            c: self.scales[c].ticks(axis) for c in "xy" if (axis := self._guide(c, "axis"))
        }
        longest = {
            c: max((len(text) for _, text in own), default=0) for c, own in self.ticks.items()
        }
        self.slanted = bool(self._guide("x", "axis").get("labelAngle"))
        sided = (own for own in layers if own.mark.get("x") == -6)  # labels in place of an axis
        names = [len(str(row[own.encoding["text"]["field"]])) for own in sided for row in own.rows]
        letters = max(longest.get("y", 0), *names, 0.7 * longest.get("x", 0) * self.slanted, 2)
        self.left = 8 + LETTER * letters + LINE * bool(self._title("y"))
        self.under = (
            LINE + 0.55 * LETTER * longest.get("x", 0) * self.slanted if "x" in self.ticks else 0
        )
        self.width, self.height = width - self.left - 12, height - 45

    def svg(self) -> str:
        parts = [*self._axes(), *(_tag("g", "".join(self._marks(own))) for own in self.layers)]
        y = self.height + self.under + LINE * bool(self._title("x")) + 8
        legends, y = self._legends(y)
        box = f"{-self.left:.0f} -14 {self.full_width} {y + 16:.0f}"
        return _tag(
            "svg", "".join(parts + legends), viewBox=box, font_size=FONT, fill=INK, role="img"
        )

    def _scale(self, name: str) -> Scale | None:
        used = [
            (own.encoding[channel], own.rows)
            for own in self.layers
            for channel in (name, f"{name}2")
            if "field" in own.encoding.get(channel, ())
        ]
        values = [row[channel["field"]] for channel, rows in used for row in rows]
        return Scale(used[0][0], values) if used else None

    def _guide(self, channel: str, kind: str) -> dict[str, Any]:
        scale = self.scales.get(channel)
        return (scale and scale.channel.get(kind)) or {}

    def _title(self, channel: str) -> str:
        return (self._guide(channel, "axis") and self.scales[channel].channel.get("title")) or ""

    def _place(self, channel: str, share: float) -> float:
        """Numbers go up, and names go down."""
        if channel == "x":
            return share * self.width
        return (share if self.scales["y"].discrete else 1 - share) * self.height

    def _axes(self) -> Iterator[str]:
        ticks = [(self._place("y", share), text) for share, text in self.ticks.get("y", ())]
        for y, text in _apart(ticks, [FONT / 2] * len(ticks)):
            yield _text(text, -5, y + 4, "end")
            if self._guide("y", "axis").get("grid", not self.scales["y"].discrete):
                yield _tag("line", x2=self.width, y1=y, y2=y, stroke=INK, opacity=0.25)
        ticks = [(self._place("x", share), text) for share, text in self.ticks.get("x", ())]
        room = [8 if self.slanted else LETTER * len(text) / 2 + 3 for _, text in ticks]
        for x, text in _apart(ticks, room):
            y, turn = self.height + LINE - 2, f"rotate(-35 {x:.0f} {self.height + LINE})"
            yield _text(text, x, y, "end", transform=turn) if self.slanted else _text(text, x, y)
        yield _text(self._title("x"), self.width / 2, self.height + self.under + LINE - 2)
        yield _text(self._title("y"), -self.height / 2, FONT - self.left, transform="rotate(-90)")

    def _legends(self, y: float) -> tuple[list[str], float]:
        parts, x = [], 0.0
        for channel in (name for name in ("color", "fill") if self._guide(name, "legend")):
            scale, legend = self.scales[channel], self._guide(channel, "legend")
            if not scale.discrete:
                length, stops = self.width - 45, scale.options["range"]
                ramp = (
                    _tag("stop", offset=i / (len(stops) - 1), stop_color=c)
                    for i, c in enumerate(stops)
                )
                parts.append(
                    _tag("linearGradient", "".join(ramp), id=(name := f"ramp{next(_ids)}"))
                )
                parts.append(_tag("rect", y=y, width=length, height=9, fill=f"url(#{name})"))
                parts += [
                    _text(text, share * length, y + 21) for share, text in scale.ticks(legend)
                ]
                x += length + 22
                continue
            if title := legend.get("title"):
                parts.append(_text(title, x, y + 9, "start"))
                x += LETTER * len(title) + 4
            for value, (_, text) in zip(scale.domain, scale.ticks(legend), strict=True):
                if x and x + 12 + LETTER * len(text) > self.width + 12:
                    x, y = 0.0, y + LINE
                parts.append(_tag("rect", x=x, y=y, width=9, height=9, fill=scale.colour(value)))
                parts.append(_text(text, x + 12, y + 9, "start"))
                x += 20 + LETTER * len(text)
        return parts, y + 1.6 * LINE * bool(parts)

    def _marks(self, layer: Layer) -> Iterator[str]:
        mark, encoding = layer.mark, layer.encoding
        fields = {name: own["field"] for name, own in encoding.items() if "field" in own}
        lines: dict[tuple, list[Row]] = defaultdict(list)
        for row in layer.rows if mark.get("opacity") != 0 else ():
            values = {name: row[field] for name, field in fields.items()}
            if mark["type"] in ("line", "area"):
                lines[values.get("color"), values.get("detail")].append(values)
            elif None not in values.values() and values.get("opacity") != 0:
                yield self._shape(mark, values)
        for rows in lines.values():
            for known, stretch in itertools.groupby(rows, lambda row: None not in row.values()):
                yield self._path(mark, list(stretch)) if known else ""

    def _colour(self, mark: dict[str, Any], values: Row) -> str:
        given = (self.scales[c].colour(values[c]) for c in ("color", "fill") if c in values)
        return next(given, mark.get("color", INK))

    def _span(self, channel: str, mark: dict[str, Any], values: Row) -> tuple[float, float]:
        """Where a mark begins and ends along one axis."""
        length = self.width if channel == "x" else self.height
        if channel not in values:
            named = {"width": length, "width / 2": length / 2, "height - 3": length - 3}
            fixed = mark.get(channel)
            fixed = named[fixed["expr"]] if isinstance(fixed, dict) else fixed
            return (0, length) if fixed is None else (fixed, fixed)
        scale = self.scales[channel]
        start = self._place(channel, scale.share(values[channel]))
        if f"{channel}2" in values:
            return start, self._place(channel, scale.share(values[f"{channel}2"]))
        if mark["type"] == "bar" and not scale.discrete:
            return start, self._place(channel, scale.share(0))
        half = scale.band * length * {"bar": 0.45, "rect": 0.5}.get(mark["type"], 0)
        return start - half, start + half

    def _shape(self, mark: dict[str, Any], values: Row) -> str:
        (x, x2), (y, y2) = (self._span(channel, mark, values) for channel in "xy")
        colour, opacity = self._colour(mark, values), mark.get("opacity")
        match mark["type"]:
            case "bar" | "rect":
                size = {"width": abs(x2 - x), "height": abs(y2 - y)}
                crisp = "crispEdges" if "stroke" in mark else None  # no seams between cells
                place = {"x": min(x, x2), "y": min(y, y2), "shape_rendering": crisp}
                return _tag("rect", **place, **size, fill=colour, opacity=opacity)
            case "circle":
                radius = (mark["size"] / 4) ** 0.5
                return _tag("circle", cx=x, cy=y, r=radius, fill=colour, stroke=mark.get("stroke"))
            case "rule":
                return _tag("line", x1=x, x2=x2, y1=y, y2=y2, stroke=colour, stroke_dasharray="3 3")
            case "text":
                size, anchor = (
                    mark.get("fontSize", FONT),
                    ANCHORS.get(mark.get("align", ""), "middle"),
                )
                y += mark.get("dy", 0) + size * BASELINES.get(mark.get("baseline", ""), 0.35)
                text = values.get("text", mark.get("text", ""))
                return _text(text, x + mark.get("dx", 0), y, anchor, fill=colour, font_size=size)
            case "image":
                style = None if mark["smooth"] else "image-rendering: pixelated"
                box = {"width": self.width, "height": self.height, "preserveAspectRatio": "none"}
                return _tag("image", href=values["url"], style=style, **box)
        raise NotImplementedError(f"reports cannot draw the mark {mark['type']}")

    def _path(self, mark: dict[str, Any], rows: list[Row]) -> str:
        spans = [(self._span("x", mark, row)[0], self._span("y", mark, row)) for row in rows]
        points, colour = [(x, y) for x, (y, _) in spans], self._colour(mark, rows[0])
        if mark["type"] == "area":
            points += [(x, y2) for x, (_, y2) in reversed(spans)]
        listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        if mark["type"] == "area":
            return _tag("polygon", points=listed, fill=colour, opacity=mark.get("opacity"))
        dashes = " ".join(map(str, mark.get("strokeDash", ()))) or None
        style = {"stroke_width": mark.get("strokeWidth", 2), "stroke_dasharray": dashes}
        return _tag("polyline", points=listed, fill="none", stroke=colour, **style)
