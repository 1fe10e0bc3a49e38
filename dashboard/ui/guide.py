"""What the Guide has asked the worker, and the markup that its parts share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import streamlit as st

from actlab.runs import markup
from ui import show
from ui.tab import Tab

TICK_SECONDS = 0.15
LOST = "The measurement stopped when this tab lost its connection."


@dataclass(eq=False)
class Question:
    """A job that gives one answer. The last answer stays until the next has come."""

    tab: Tab
    slot: str
    _answer: Any = None

    @property
    def asked(self) -> bool:
        return self.slot in self.tab.jobs

    @property
    def error(self) -> str | None:
        job = self.tab.jobs.get(self.slot)
        if not (job and job.ended):
            return None
        return job.error or (LOST if self.answer() is None else None)

    def ask(self, kind: str, **arguments: Any) -> None:
        self.tab.start(self.slot, kind, arguments)

    def follow(self, kind: str, **arguments: Any) -> None:
        """Ask, unless this is what was asked last."""
        with self.tab.lock:
            if not self.asked or self.tab.jobs[self.slot].arguments != arguments:
                self.ask(kind, **arguments)

    def live(self) -> bool:
        return self.asked and not self.tab.jobs[self.slot].ended

    def answer(self) -> Any:
        with self.tab.lock:
            if self.asked and (news := self.tab.jobs[self.slot].news()):
                self._answer = news[-1]
            return self._answer


@dataclass(eq=False)
class Guide:
    tab: Tab
    _questions: dict[str, Question] = field(default_factory=dict)

    def question(self, name: str) -> Question:
        return self._questions.setdefault(name, Question(self.tab, f"guide_{name}"))


def awaiting(draw: Callable[[], object], *questions: Question) -> None:
    """Draw now, and again when the answers have come."""
    show.ticking(draw, TICK_SECONDS, lambda: any(question.live() for question in questions))


@cache
def _macros() -> Any:
    return markup.templates().from_string(_beside("guide.html")).module


def _beside(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def styles() -> None:
    st.html(f"<style>{_beside('guide.css')}</style>")


def part(name: str, *arguments: object) -> None:
    """One of the macros in guide.html."""
    st.html(str(getattr(_macros(), name)(*arguments)))
