"""The one exception for anything that the user can put right, and safe text for a terminal."""

import re

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    """A name from someone else's file may hold codes that rewrite the screen: spell them out."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


class InputError(ValueError):
    """A setting, file or request that cannot be used. The message names the cause."""
