"""The verdict and summary of a run in which no problem was found."""

import numpy as np

from actlab.diagnose import wording
from actlab.diagnose.evidence import Evidence
from actlab.diagnose.findings import Cause, Stage
from actlab.diagnose.wording import figure

OBJECTIVES = {
    "adversarial": "A loss that a second network sets",
    "reinforcement": "A reinforcement loss",
    "contrastive": "A contrastive loss",
}


def unobserved(e: Evidence) -> str:
    """Why the inside cannot be vouched for, if it cannot."""
    if e.setup.unobserved:
        return e.setup.unobserved[0]
    if not (e.curves or e.setup.attention):
        return "No activation was observed."
    unseen = np.flatnonzero(np.isnan(e.now("sparsity")))
    return f"Nothing was measured in {wording.layers(e.named(unseen))}." if len(unseen) else ""


def without_problems(
    e: Evidence, stage: Stage, unseen: str, warnings: list[Cause]
) -> tuple[str, str]:
    """The verdict and the summary."""
    warning = wording.headline(warnings[0]) if warnings else ""
    if unseen:
        state = "It learns" if stage <= Stage.LEARNING else "It has not been seen to learn"
        return "undetermined", f"{state}, but not everything could be observed. {unseen}"
    if stage <= Stage.LEARNING:
        if warnings and warnings[0].why == "overfit":
            return "healthy", warning
        return "healthy", f"{warning} It learns all the same. " * bool(warning) + figures(e)
    if stage != Stage.UNKNOWN:
        early = "It is too early" if e.live or e.step < 2 else f"{e.step:,} steps are too few"
        return "undetermined", f"{early} to tell. {warning or figures(e)}"
    layers = f"this rests on the layers alone. {warning or 'They are sound.'}"
    if not e.supervised:
        loss = OBJECTIVES[e.setup.objective]
        return "healthy", f"{loss} cannot say whether it learns, so {layers}"
    start, now = e.first("loss"), e.last("loss")
    if e.last("target_correlation") < 0.3:
        return "undetermined", f"The outputs do not seem to follow their targets. {figures(e)}"
    if start - now > 0.1 * abs(start):
        return "healthy", f"{figures(e)} It has no baseline, so {layers}"
    return "undetermined", f"There is no baseline to tell whether it has learnt. {figures(e)}"


def figures(e: Evidence, *, short: bool = False) -> str:
    """The loss and the score, each beside a guess's. If it falls `short`, beside a fit's too."""
    loss, constant = e.last("loss"), e.last("constant_loss")
    if not np.isfinite(loss):
        return "No loss was recorded."
    if not constant > 0:
        return f"The loss went from {figure(e.first('loss'))} to {figure(loss)}."
    text = f"The loss is {figure(loss)}, where guessing gives {figure(constant)}."
    held_out = np.isfinite(e.last("val_score")) and e.peak("val_score") <= 1
    score, chance, fit = (
        e.last(f"val_{name}" if held_out and np.isfinite(e.last(f"val_{name}")) else name)
        for name in ("score", "constant_score", "fit_score")
    )
    if not np.isfinite(score + chance):
        return text
    show = "{:.0%}".format if e.setup.classes else lambda value: figure(round(value, 2))
    if e.setup.classes and not 0.02 < chance < 0.95:
        show = "{:.1%}".format
    rivals = [f"{show(chance)} by guessing"] * bool(e.setup.classes)
    rivals += [f"{show(fit)} by a simple fit"] * bool(short and fit > score)
    name, rows = e.recording.score_name, "held-out" if held_out else "training"
    against = f", against {' and '.join(rivals)}" * bool(rivals)
    return f"{text} {name[0].upper()}{name[1:]} on {rows} rows is {show(score)}{against}."
