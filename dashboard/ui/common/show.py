"""Putting HTML and charts on the page.

Streamlit reads most strings as Markdown, images included. So whatever may hold a user's text is
drawn through the escaped templates that the reports use.
"""

from typing import Any, TypeVar

import pyarrow as pa
import streamlit as st

from actlab.charts.chart import IMAGE, Chart
from actlab.report import html
from ui.common import private_streamlit

T = TypeVar("T")

# A new picture is blank until the browser has decoded it, so the ones before it stay underneath.
IMAGES_KEPT = 3
# These heights are reserved, so that nothing jumps when a text grows by a line.
RESERVED_HEIGHTS = """
.al-title { min-height: 2.5em; }
.al-verdict { min-height: 5.9em; }
"""


def styles(*more: str) -> None:
    """Add the style sheet that every page needs, followed by `more`."""
    sheets = [html.styles(), private_streamlit.PAGE_STYLES, RESERVED_HEIGHTS, *more]
    st.html(f"<style>{''.join(sheets)}</style>")


def part(macro: str, *arguments: object) -> None:
    """Draw one of the macros in report/templates/parts.html."""
    st.html(html.part(macro, *arguments))


def title(name: str, question: str, note: str) -> None:
    """Draw a heading with a note under it. Findings link to it by its name."""
    part("title", name, question, note)


def problem(text: object) -> None:
    part("notice", str(text), "problem")


def chart(
    name: str, design: Chart[T], subject: T, *, selection: str | None = None
) -> dict[str, Any]:
    """Draw a chart of a subject. With `selection`, return the fields of the mark last clicked."""
    tables = design.tables(subject)
    if IMAGE in tables:
        tables[IMAGE] = _with_earlier_images(name, tables[IMAGE])
    spec = design.spec() | {"datasets": tables}
    # An axis keeps names in the order in which it first met them, so other names need a new chart.
    # Streamlit builds one whenever the spec changes.
    axis_names = _axis_names(tables)
    if axis_names:
        spec["usermeta"] = spec.get("usermeta", {}) | {"names": axis_names}

    key = _chart_key(name)
    if not selection:
        st.vega_lite_chart(spec=spec, width="stretch", key=key, alt=design.question)
        return {}
    event = st.vega_lite_chart(
        spec=spec, width="stretch", key=key, alt=design.question, on_select="rerun"
    )
    return _clicked_mark(event, selection)


def last_clicked(name: str, selection: str) -> dict[str, Any]:
    """Return the fields of the mark last clicked in a chart, even before the chart is drawn."""
    return _clicked_mark(st.session_state.get(_chart_key(name), {}), selection)


def _clicked_mark(event: Any, selection: str) -> dict[str, Any]:
    marks = event.get("selection", {}).get(selection)
    return dict(marks[0]) if marks else {}


def panel(
    name: str, design: Chart[T], subject: T, *, selection: str | None = None, heading: str = ""
) -> dict[str, Any]:
    """Draw a chart under its question, or under `heading`. It returns what `chart` does."""
    title(name, heading or design.question, design.note_for(subject))
    return chart(name, design, subject, selection=selection)


def row(designs: dict[str, Chart[T]], subject: T) -> None:
    """Draw several charts of one subject side by side."""
    columns = st.columns(len(designs), border=True, gap="xsmall")
    for column, (name, design) in zip(columns, designs.items(), strict=True):
        with column:
            panel(name, design, subject)


def _chart_key(name: str) -> str:
    return f"chart_{name}"


def _axis_names(tables: dict[str, pa.Table]) -> list[str]:
    """Return the names in the first table that has any, unless they are mere numbers."""
    for table in tables.values():
        if "name" in table.column_names and len(table) > 0:
            names = table["name"]
            return [] if str(names[0]).isdecimal() else sorted(names.unique().to_pylist())
    return []


def _with_earlier_images(name: str, latest: pa.Table) -> pa.Table:
    """Return a table of a chart's last few pictures, with the newest on top."""
    key = f"images_{name}"
    urls = latest["url"].to_pylist()
    if urls:
        earlier = [url for url in st.session_state.get(key, []) if url not in urls]
        urls = (earlier + urls)[-IMAGES_KEPT:]
    st.session_state[key] = urls
    return pa.table({"url": pa.array(urls, pa.string()), "order": pa.array(range(len(urls)), "f8")})
