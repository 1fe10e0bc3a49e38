"""Putting things on the page. Whatever may hold a user's text goes through escaped HTML, since
Streamlit reads most strings as Markdown."""

from typing import Any, TypeVar

import pyarrow as pa
import streamlit as st

from actlab.charts.chart import IMAGE, Chart
from actlab.report import html

T = TypeVar("T")

TRAIL = 3  # pictures kept under a new one, which is blank until the browser has decoded it
STYLES = """
[data-testid="stMainBlockContainer"] { padding-left: 1.6rem; padding-right: 1.6rem; }
[data-stale="true"] { opacity: 1 !important; }
[data-testid="stStatusWidget"] { display: none; }
[class*="st-key-unseen_"] { display: none; }
.al-title { min-height: 2.5em; }
.al-verdict { min-height: 5.9em; }
"""


def styles(more: str) -> None:
    st.html(f"<style>{html.styles()}{STYLES}{more}</style>")


def part(name: str, *arguments: object) -> None:
    st.html(html.part(name, *arguments))


def problem(text: object) -> None:
    part("notice", str(text), "problem")


def chart(
    name: str, drawn: Chart[T], subject: T, *, selection: str | None = None
) -> dict[str, Any]:
    """Draw a chart. With `selection`, returns the fields of the mark that was last clicked."""
    tables = drawn.tables(subject)
    if IMAGE in tables:
        tables[IMAGE] = _with_trail(name, tables[IMAGE])
    spec = drawn.spec() | {"datasets": tables}
    # An axis keeps names in the order in which it first met them, so other names need a new chart.
    columns = (own["name"] for own in tables.values() if "name" in own.column_names and len(own))
    if (names := next(columns, None)) is not None and not str(names[0]).isdecimal():
        spec["usermeta"] = spec.get("usermeta", {}) | {"names": sorted(names.unique().to_pylist())}
    if not selection:
        st.vega_lite_chart(spec=spec, width="stretch", key=f"chart_{name}", alt=drawn.question)
        return {}
    event = st.vega_lite_chart(
        spec=spec, width="stretch", key=f"chart_{name}", alt=drawn.question, on_select="rerun"
    )
    return dict(next(iter(event["selection"].get(selection) or ()), {}))


def panel(
    name: str, drawn: Chart[T], subject: T, *, selection: str | None = None, title: str = ""
) -> dict[str, Any]:
    """A chart under its question."""
    part("title", name, title or drawn.question, drawn.note_for(subject))
    return chart(name, drawn, subject, selection=selection)


def row(charts: dict[str, Chart[T]], subject: T) -> None:
    columns = st.columns(len(charts), border=True, gap="xsmall")
    for column, (name, drawn) in zip(columns, charts.items(), strict=True):
        with column:
            panel(name, drawn, subject)


def _with_trail(name: str, latest: pa.Table) -> pa.Table:
    key, new = f"trail_{name}", latest["url"].to_pylist()
    earlier = [url for url in st.session_state.get(key, []) if url not in new]
    urls = st.session_state[key] = (earlier + new)[-TRAIL:] if new else []
    return pa.table({"url": pa.array(urls, pa.string()), "order": pa.array(range(len(urls)), "f8")})
