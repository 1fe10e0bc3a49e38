"""Writes single SVG elements, with every attribute and text escaped."""

from typing import Any

from markupsafe import escape

FONT_SIZE = 11  # pixels
LETTER_WIDTH = 5.8  # pixels, on average; the font is the reader's, so text cannot be measured
LINE_HEIGHT = 14  # pixels


def element(name: str, content: str = "", /, **attributes: Any) -> str:
    """Returns one element. `content` must be SVG already, since it is not escaped.

    An underscore in an attribute's name becomes a hyphen. An attribute that is None is left out.
    """
    written = ""
    for attribute, value in attributes.items():
        if value is None:
            continue
        if isinstance(value, float) and value > 1:  # Round positions, but not opacities.
            value = f"{value:.1f}"
        written += f' {attribute.replace("_", "-")}="{escape(value)}"'
    return f"<{name}{written}>{content}</{name}>"


def text_element(text: str, x: float, y: float, anchor: str = "middle", **attributes: Any) -> str:
    return element("text", str(escape(text)), x=x, y=y, text_anchor=anchor, **attributes)
