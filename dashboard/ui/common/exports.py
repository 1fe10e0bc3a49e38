"""Download buttons. A file is built only when its button is pressed."""

import mimetypes
import re
from collections.abc import Callable
from functools import partial

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from actlab.report import export
from actlab.run import Run

# The label and the tooltip of each format in which a run can be exported.
RUN_FORMATS = {
    ".html": ("Report (HTML)", "The verdict and charts, in one file that opens offline."),
    ".csv": ("Layer table (CSV)", "Every measure, for every layer and frame."),
    ".json": ("Results (JSON)", "The experiment, findings and tables."),
    ".zip": ("Everything (zip)", "With weights and a PyTorch script; it reopens."),
}
LONGEST_NAME_BYTES = 150  # most file systems allow 255


def popover() -> DeltaGenerator:
    """Draw the Export button, and return the popover that it opens."""
    return st.popover("Export", icon=":material/download:")


def download_button(
    label: str, title: str, suffix: str, build: Callable[[], bytes], tooltip: str | None = None
) -> None:
    """Offer the bytes from `build` as a file that is named after `title`."""
    st.download_button(
        label,
        data=build,
        file_name=_file_stem(title) + suffix,
        mime=mimetypes.types_map[suffix],
        help=tooltip,
        on_click="ignore",
        width="stretch",
    )


def run_buttons(title: str, get_run: Callable[[], Run | None]) -> None:
    """Offer a run in every format, as it stands when the button is pressed."""

    def build(suffix: str) -> bytes:
        run = get_run()
        if run is None:
            raise LookupError("there is no run to export yet")
        return export.FORMATS[suffix](run.snapshot())

    for suffix, (label, tooltip) in RUN_FORMATS.items():
        download_button(label, title, suffix, partial(build, suffix), tooltip)


def _file_stem(title: str) -> str:
    words = re.findall(r"-?\w[\w.]*", title.replace("×", "x"))  # numbers keep their sign and point
    shortened = "_".join(words).encode()[:LONGEST_NAME_BYTES]
    return shortened.decode(errors="ignore") or "run"
