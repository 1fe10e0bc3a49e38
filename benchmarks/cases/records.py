"""What is known of each reported mistake and sound training: its label, and the set it came in.

The manual gives each set's accuracy from before any rule was tuned on it. So a case must stay in
the set that it was collected in, and new cases need a new set.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

Script = tuple[nn.Module, Optimizer, Callable[..., Any]]  # The last item runs the training loop.


@dataclass(frozen=True)
class CaseSet:
    """Cases that were collected together. A score on a set that was tuned on flatters the rules."""

    name: str
    tuned_on: bool


# Each of these was run once unseen, and the rules were tuned on it afterwards.
FIRST_SET = CaseSet("first", tuned_on=True)
SECOND_SET = CaseSet("second", tuned_on=True)
CASE_SETS = {case_set.name: case_set for case_set in (FIRST_SET, SECOND_SET)}


@dataclass(frozen=True)
class ReportedMistake:
    """A training with a mistake in it. With `build(fixed=True)`, it is healthy."""

    build: Callable[..., Script]
    collected_in: CaseSet
    verdicts: set[str]  # Any one of these is right for the broken form.


@dataclass(frozen=True)
class SoundTraining:
    """A training that has no problem."""

    build: Callable[[], Script]
    collected_in: CaseSet
