"""The one exception for anything that the user can put right, and safe text for a terminal."""

import re

# Control codes other than tab and newline, and the marks that change the direction of text.
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(ValueError):
    """A setting, file or request that cannot be used. The message names the cause."""


def printable(text: object) -> str:
    """Spell out control codes, since a name from someone else's file could rewrite the screen."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), str(text))
