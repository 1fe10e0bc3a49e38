"""The Guide's own styles and HTML, and its way of waiting for the worker."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import streamlit as st

from actlab.jobs.client import Job
from actlab.report import html
from ui.common import browser, private_streamlit

FOLDER = Path(__file__).parent
REDRAW_SECONDS = 0.15  # while a job is running


def styles() -> None:
    guide_styles = (FOLDER / "guide.css").read_text("utf-8")
    st.html(f"<style>{private_streamlit.ARTICLE_STYLES}{guide_styles}</style>")


def part(macro: str, *arguments: object) -> None:
    """Draw one of the macros in guide.html."""
    render = getattr(_macros(), macro)
    st.html(str(render(*arguments)))


@cache
def _macros() -> Any:
    template = (FOLDER / "guide.html").read_text("utf-8")
    return html.templates().from_string(template).module


def redraw_until_done(name: str, draw: Callable[[], object], *jobs: Job) -> None:
    """Draw a part of the page now, and again until all the jobs have ended."""
    browser.ticking(name, draw, REDRAW_SECONDS, live_state=lambda: any(job.live for job in jobs))
