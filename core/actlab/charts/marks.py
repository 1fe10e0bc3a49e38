"""The marks that several charts share, each beside the function that fills its table."""

import base64
import io
from typing import Any

import altair as alt
import numpy as np
from PIL import Image

from actlab.charts.chart import IMAGE, Tables
from actlab.charts.colours import INK


def from_table(name: str) -> alt.Chart:
    """Starts a layer of a chart, which reads the table of this name."""
    return alt.Chart(alt.NamedData(name))


def invisible_points(table: str, **channels: Any) -> alt.Chart:
    """Holds an axis open to a table's values, so that the axis does not jump as data arrives."""
    return from_table(table).mark_point(opacity=0, size=0, aria=False).encode(**channels)


def message() -> alt.Chart:
    """Writes a line at the top of the plot, to say why something is not drawn."""
    position: dict[str, Any] = {"x": alt.ExprRef("width / 2"), "y": 7}
    text = from_table("message").mark_text(color=INK, fontSize=12, **position)
    return text.encode(text="text:N")


def message_table(text: str) -> Tables:
    return {"message": {"text": [text]}}


def zero_label() -> alt.Chart:
    """Writes on the floor of a log axis that the floor stands for zero."""
    position: dict[str, Any] = {"x": alt.ExprRef("width"), "y": alt.ExprRef("height - 3")}
    text = from_table("zero").mark_text(
        align="right", baseline="bottom", fontSize=10, color=INK, **position
    )
    return text.encode(text="text:N")


def zero_label_table(*, shown: bool) -> Tables:
    return {"zero": {"text": ["exactly 0" if shown else ""]}}


def picture(*, smooth: bool) -> alt.Chart:
    """Fills the plot with a picture.

    A page may add earlier pictures to the table. They lie under the new one while the browser
    decodes it, so that the chart does not blink.
    """
    whole_plot: dict[str, Any] = {
        "x": 0,
        "y": 0,
        "width": alt.ExprRef("width"),
        "height": alt.ExprRef("height"),
    }
    image = from_table(IMAGE).mark_image(
        aspect=False, smooth=smooth, align="left", baseline="top", aria=False, **whole_plot
    )
    return image.encode(url="url:N", key="url:N", order="order:Q")


def picture_table(pixels: np.ndarray | None) -> Tables:
    """Encodes pixels of shape (height, width, RGB) as a PNG. None leaves the plot empty."""
    if pixels is None:
        return {IMAGE: {"url": np.array([], dtype=str), "order": []}}
    png = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(png, "PNG", compress_level=1)
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return {IMAGE: {"url": [url], "order": [0]}}
