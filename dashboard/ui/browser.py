"""What has to happen in the browser: pacing redraws, clicks on HTML, and the Back button."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import streamlit as st

FIRST_PERIOD_MS = 3101

_periods: dict[str, int] = {}
_component = st.components.v2.component(
    "actlab", js=Path(__file__).with_suffix(".js").read_text("utf-8"), isolate_styles=False
)


def _mount(job: str, name: str, **data: Any) -> Any:
    key = f"unseen_{job}_{name}"
    return _component(key=key, data={"job": job, **data}, on_value_change=lambda: None).value


def install(stepwise: str, owners: dict[str, str]) -> None:
    """Prepare the page for `ticking`. And let a new address on the same page replace the old, so
    that Back leaves the page at once, except on the page whose path is `stepwise`. A link belongs
    to the path of the first name in `owners` that it holds."""
    _mount("install", "page", stepwise=stepwise, owners=list(owners.items()))


def ticking(
    name: str,
    draw: Callable[[], object],
    seconds: float,
    live: Callable[[], object],
    since: object = None,
) -> None:
    """Redraw part of the page while `live()` is true, and the whole page when its value changes.
    `since` is the value that the rest of the page was drawn for, if it may have changed already.

    Streamlit's timer asks for redraws however far behind the browser is, and at 500 unread messages
    the server drops it without a word. So the timer is slow, and the browser fires it early, each
    time that it has painted the last redraw. It tells the timers apart by their periods.
    """
    began = live() if since is None else since
    period = _periods.setdefault(name, FIRST_PERIOD_MS + len(_periods))

    def tick() -> None:
        if began and live() != began:
            st.rerun()
        with st.container():
            draw()
            if began:
                _mount("pace", name, ms=1000 * seconds, period=period, drawn=time.monotonic())

    st.fragment(tick, run_every=period / 1000 if began else None)()


def picked(name: str, html: str) -> str | None:
    """Draw HTML. Returns the `data-pick` of the element in it that has just been clicked."""
    with st.container():
        st.html(html)
        return _mount("picks", name)


def last_picked(name: str) -> str | None:
    """The same, for what is drawn before that HTML."""
    return st.session_state.get(f"unseen_picks_{name}", {}).get("value")
