"""The table of rules, and how their causes become findings and a verdict."""

from collections.abc import Callable, Iterable

import numpy as np

from actlab.diagnose import (
    direct,
    flat,
    gradients,
    heads,
    learning,
    summaries,
    task,
    units,
    wording,
)
from actlab.diagnose.evidence import BARELY_TRAINED, Evidence, highest
from actlab.diagnose.findings import Cause, Diagnosis, Learning, Severity, Stage
from actlab.diagnose.inspection import diagnose_inspection
from actlab.recording import Recording

# What is seen directly stands above what is inferred, and a cause above what it can bring about.
DIRECT: tuple[Callable[[Evidence], Iterable[Cause]], ...] = (
    direct.observed,
    direct.constant_data,
    direct.rate_gone,
    direct.unrelated_labels,
    direct.collapse,
    direct.over_regularised,
)
INFERRED: tuple[Callable[[Evidence], Cause | None], ...] = (
    task.overflow,
    units.no_gradient,
    units.symmetric_units,
    task.output_range,
    task.rectified_logits,
    task.unscaled_data,
    flat.saturation,
    heads.saturated_attention,
    gradients.exploding_gradients,
    gradients.high_initial_loss,
    task.went_blind,
    flat.dying_units,
    flat.silent_units,
    gradients.vanishing_gradients,
    units.no_nonlinearity,
    task.squashed_twice,
    flat.partly_saturated,
    task.flat_loss,
    gradients.loss_jump,
    task.blind,
    units.lost_plasticity,
    units.not_zero_centred,
    units.dense,
    units.unbounded,
)
# What the data's scale can bring about. It is the verdict only if one of these is seen.
DAMAGE = ("saturation", "exploding_gradients", "dying_units", "vanishing_gradients")


def diagnose(recording: Recording) -> Diagnosis:
    """How training went, and the first cause of what is wrong, with all else that was seen."""
    if not recording.frames:
        return Diagnosis("undetermined", "Nothing has been measured yet.", ())
    with np.errstate(all="ignore"):
        return (diagnose_inspection if recording.setup.inspected else _diagnose)(
            Evidence(recording)
        )


def needs_more_frames(recording: Recording, diagnosis: Diagnosis) -> bool:
    """Whether a run with only a few frames could get another verdict from the usual number.

    A loss that has been huge may have swung between them, and they understate how far the weights
    have moved.
    """
    with np.errstate(all="ignore"):
        e = Evidence(recording)
        wild = highest(e.relative_loss) >= gradients.CALM and e.relative_loss[-1] > 0.1
        if wild and diagnosis.learning in ("learnt", "partial"):
            return diagnosis.verdict != "exploding_gradients"
        if not 0.4 * BARELY_TRAINED < e.cumulative_update < BARELY_TRAINED:
            return False
        e.cumulative_update = BARELY_TRAINED
        return _diagnose(e).state != diagnosis.state


def _diagnose(e: Evidence) -> Diagnosis:
    seen = _causes(e)
    damaged = any(wording.kind(cause) in (*DAMAGE, "unscaled_data") for cause in seen)
    severe = any(cause.severe for cause in seen)
    outcome, stage = learning.judge(e, damaged=damaged or severe, severe=severe)
    if stage <= Stage.LEARNING or not seen:  # with damage, poor held-out figures have their cause
        seen += direct.overfitting(e)
    seen.sort(key=lambda c: (wording.is_note(c), c.blamed_from is None, c.secondary))
    # A loop of a few steps is a trial of the script.
    trial = e.setup.watched and e.step < learning.ENOUGH_STEPS and outcome in ("partial", "stalled")
    problems = _problems(seen, stage, e)
    if trial and problems and _may_heal(problems[0], outcome == "partial" and _falling(e)):
        problems = _problems(seen, Stage.EARLY, e)
    unobserved = summaries.unobserved(e)
    others = [c for c in seen if c not in problems and (c.warns or (problems and c.layers))]
    untrained = stage == Stage.UNKNOWN and e.cumulative_update < 10 * learning.UNMOVED
    if not (problems or unobserved) and (stage == Stage.FAILED or untrained):
        slow = _slow(e, outcome)
        if trial and not (outcome == "stalled" and e.barely_trained and e.step > learning.SETTLED):
            others, outcome, stage = [slow, *others], "unknown", Stage.EARLY
        else:
            problems = [slow]

    def severity(cause: Cause) -> Severity:
        return "problem" if cause in problems else "note" if wording.is_note(cause) else "warning"

    causes, pretrained = problems + others, e.setup.pretrained
    findings = tuple(wording.finding(c, severity(c), pretrained=pretrained) for c in causes)
    if problems:
        summary = findings[0].message
        if findings[0].kind == "unscaled_data" and len(problems) > 1:
            summary += " " + wording.headline(problems[1])
        return Diagnosis(findings[0].kind, summary, findings, outcome)
    warnings = [cause for cause in others if not wording.is_note(cause)]
    verdict, summary = summaries.without_problems(e, stage, unobserved, warnings)
    return Diagnosis(verdict, summary, findings, outcome)


def _causes(e: Evidence) -> list[Cause]:
    seen = [cause for rule in DIRECT for cause in rule(e)]
    seen += [cause for rule in INFERRED if (cause := rule(e))]
    if any(cause.what.startswith("nan_") for cause in seen):  # its origin is known
        seen = [cause for cause in seen if cause.what != "diverged"]
    return [cause for cause in seen if not (wording.is_note(cause) and e.setup.pretrained)]


def _problems(seen: list[Cause], stage: Stage, e: Evidence) -> list[Cause]:
    """The causes that explain a failure, or none while there is no failure to explain."""
    causes = [cause for cause in seen if cause.blamed_from is not None]
    certain = [cause for cause in causes if cause.blamed_from == Stage.LEARNT]
    if certain and (stage <= Stage.LEARNING or certain[0].what in direct.SEEN):
        return certain
    # Steps that are spent on undoing a huge first loss are not too small.
    undoing = gradients.CALM <= e.relative_loss[0] > 2 * e.relative_loss[-1]
    too_slow = e.barely_trained and e.last("output_pre_grad_rms") != 0 and not undoing
    if not any(wording.kind(c) in DAMAGE for c in causes) and (too_slow or certain):
        causes = [cause for cause in causes if wording.kind(cause) != "unscaled_data"]
    blamed = [c for c in causes if c.blamed_from is not None and stage >= c.blamed_from]
    return (
        blamed
        if stage == Stage.UNKNOWN or not blamed
        else [c for c in causes if c.warns or c in blamed]
    )


def _may_heal(cause: Cause, getting_on: bool) -> bool:
    mild = wording.kind(cause) in ("dying_units", "vanishing_gradients") and not cause.severe
    return cause.what not in direct.SEEN and (mild or getting_on)


def _falling(e: Evidence) -> bool:
    halfway = e.relative_loss[e.steps <= e.step / 2][-1:]
    return bool((e.relative_loss[-1] < 0.98 * halfway).any())


def _slow(e: Evidence, outcome: Learning) -> Cause:
    if outcome == "worsened":
        why = "went_back"
    elif outcome == "stalled" and learning.never_rare(e):
        why = "rare_class"
    elif e.barely_trained:
        why = "small_steps"
    elif np.nanmax(e.now("update_ratio"), initial=0) >= flat.LARGE_STEP:
        why = "unsettled"
    else:
        why = "few_steps" if _falling(e) else "stalled"
    moved = int(100 * e.cumulative_update) + 1 if e.barely_trained else None
    facts = {"moved": moved, "best": min(learning.best_loss(e), e.first("loss"))}
    return Cause("slow", why, e.step, facts=facts | {"figures": summaries.figures(e, short=True)})
