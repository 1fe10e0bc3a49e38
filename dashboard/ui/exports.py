"""Download buttons. A file is built only when its button is pressed."""

import mimetypes
import re
from collections.abc import Callable
from functools import partial

import streamlit as st

from actlab.report import export
from actlab.run import Run

KINDS = {
    ".html": ("Report (HTML)", "The verdict and charts, in one file that opens offline."),
    ".csv": ("Layer table (CSV)", "Every measure, for every layer and frame."),
    ".json": ("Results (JSON)", "The experiment, findings and tables."),
    ".zip": ("Everything (zip)", "With weights and a PyTorch script; it reopens."),
}
NAME_LENGTH = 150


def download(
    label: str, title: str, suffix: str, make: Callable[[], bytes], help: str = ""
) -> None:
    """The file is named after the title of what it holds."""
    words = re.findall(r"-?\w[\w.]*", title.replace("×", "x"))
    name = ("_".join(words).encode()[:NAME_LENGTH].decode(errors="ignore") or "run") + suffix
    mime = mimetypes.types_map[suffix]
    st.download_button(
        label, make, name, mime, help=help or None, on_click="ignore", width="stretch"
    )


def buttons(title: str, run: Callable[[], Run | None]) -> None:
    def make(suffix: str) -> bytes:
        if (latest := run()) is None:
            raise LookupError("there is no run to export yet")
        return export.FORMATS[suffix](latest.snapshot())

    for suffix, (label, help) in KINDS.items():
        download(label, title, suffix, partial(make, suffix), help)
