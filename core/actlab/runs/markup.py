"""The HTML templates, whose parts the reports and the dashboard share."""

from functools import cache
from importlib.resources import files

import jinja2

from actlab.charts.colours import VERDICT_COLOURS
from actlab.diagnose import VERDICTS


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("actlab.runs"),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals |= {"verdicts": VERDICTS, "verdict_colours": VERDICT_COLOURS}
    return environment


def part(name: str, *arguments: object) -> str:
    """One of the macros in templates/parts.html."""
    return str(getattr(templates().get_template("parts.html").module, name)(*arguments))


def styles() -> str:
    return files("actlab.runs").joinpath("templates/parts.css").read_text("utf-8")
