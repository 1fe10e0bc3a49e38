"""A cause in words: the state now, then when, then why. The sentences are in `sentences`."""

from collections.abc import Sequence
from itertools import pairwise
from string import Formatter
from typing import Any, cast

from actlab.diagnose.findings import Cause, Finding, Severity
from actlab.diagnose.sentences import WHAT, WHY
from actlab.metrics import number

LISTED = 4  # layers named in a sentence


def kind(cause: Cause) -> str:
    return WHAT[cause.what].kind


def is_note(cause: Cause) -> bool:
    return WHY[cause.why].harmless


def headline(cause: Cause) -> str:
    """The state now, in one sentence."""
    return _fill(cause, WHAT[cause.what].text)


def finding(cause: Cause, severity: Severity, *, pretrained: bool) -> Finding:
    what, why = WHAT[cause.what], WHY[cause.why]
    message, chart = _fill(cause, what.text, what.when, why.text), cause.chart or what.chart
    advice = why.if_pretrained if pretrained and why.if_pretrained else why.advice
    return Finding(what.kind, severity, cause.layers, cause.step, message, chart, advice)


def _fill(cause: Cause, *sentences: str) -> str:
    text = " ".join(filter(None, sentences))
    filled = _Formatter().format(text, layers=cause.layers, step=cause.step, **cause.facts)
    return filled.replace("  ", " ").strip()


class _Formatter(Formatter):
    """Writes layers, steps and figures as they read in a sentence."""

    def format_field(self, value: Any, format_spec: str) -> str:
        match format_spec:
            case "fig":
                return figure(value)
            case "worst":
                return f"At its worst it was {figure(value)}." if value else ""
            case "layers":
                return layers(value)
            case "Layers are":
                return f"L{layers(value)[1:]} {'is' if len(value) == 1 else 'are'}"
            case "heads":
                return layers(value).replace("layer", "head")
            case "first":
                return f", first in layer {value[0]}" if value else ""
            case "top":
                return "the output" if value is None else f"layer {value}"
            case "in":
                return f", in {value[0]}" if value and value[0] else ""
            case "range":
                return " to ".join(dict.fromkeys(f"{end:.0%}" for end in (min(value), max(value))))
            case "steps":
                start, end = value
                if end - start <= 1:
                    return f"at step {end:,}"
                return f"between steps {start:,} and {end:,}"
        return format(value, format_spec)


def layers(names: Sequence[int | str]) -> str:
    """Such as "layer 3", "layers 2 to 6" or "layers fc1 and fc2"."""
    if len(names) == 1:
        return f"layer {names[0]}"
    if all(isinstance(name, int) for name in names):
        names = numbers = sorted(cast(Sequence[int], names))
        if len(numbers) > 2 and all(b - a == 1 for a, b in pairwise(numbers)):
            return f"layers {numbers[0]} to {numbers[-1]}"
    shown = [str(name) for name in names]
    if len(shown) > LISTED:
        shown[LISTED - 1 :] = [f"{len(shown) - LISTED + 1} more"]
    return f"layers {', '.join(shown[:-1])} and {shown[-1]}"


def figure(value: float) -> str:
    """Two or three digits, with an exponent only where it is shorter."""
    return number(value, ".3g" if abs(value) >= 10 else ".2g")
