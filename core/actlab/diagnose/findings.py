"""What a diagnosis says."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["problem", "warning", "note"]
Chart = Literal[
    "dead", "sparsity", "saturation", "gradient", "units", "loss", "updates", "inputs", "signal"
]

# Every verdict, with its name on screen.
VERDICTS = {
    "healthy": "Healthy",
    "dying_units": "Dying units",
    "saturation": "Saturation",
    "vanishing_gradients": "Vanishing gradients",
    "exploding_gradients": "Exploding gradients",
    "unscaled_data": "Unscaled data",
    "no_gradient": "No gradient",
    "no_nonlinearity": "No nonlinearity",
    "symmetric_units": "Symmetric units",
    "output_activation": "Wrong output",
    "slow_learning": "Slow learning",
    "undetermined": "Undetermined",
}
SICK = frozenset(VERDICTS) - {"healthy", "undetermined"}


@dataclass(frozen=True)
class Finding:
    kind: str  # a verdict, or a note such as "dense"
    severity: Severity
    layers: tuple[int | str, ...]  # by name, the first to fail first
    step: int  # where it began
    message: str  # plain text, with the evidence
    chart: Chart  # where to see it
    advice: str = ""  # what usually helps; untried


@dataclass(frozen=True)
class Diagnosis:
    verdict: str
    summary: str  # a sentence or two of plain text
    findings: tuple[Finding, ...]  # causes before their effects
