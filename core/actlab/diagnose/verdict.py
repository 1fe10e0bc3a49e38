"""The table of rules, and how their symptoms become findings and a verdict."""

from collections.abc import Callable

import numpy as np

from actlab.diagnose import ends, flat, gradients, notes, units, words
from actlab.diagnose.evidence import Evidence, Symptom
from actlab.diagnose.findings import Diagnosis, Finding, Severity
from actlab.diagnose.learning import Learning, judge
from actlab.recording import Recording

# A cause stands above what it can bring about. A new rule is one function and one row.
RULES: tuple[Callable[[Evidence], Symptom | None], ...] = (
    ends.broadcast,
    units.no_gradient,
    units.symmetric_units,
    ends.output_range,
    ends.unscaled_data,
    flat.saturation,
    gradients.exploding_gradients,
    flat.dying_units,
    gradients.vanishing_gradients,
    units.no_nonlinearity,
    ends.squashed_twice,
    notes.not_zero_centred,
    notes.dense,
    notes.unbounded,
)
# What the data's scale can bring about. It is the verdict only if one of these is seen.
DAMAGE = ("saturation", "exploding_gradients", "dying_units", "vanishing_gradients")


def diagnose(recording: Recording) -> Diagnosis:
    """The first cause of a failure to learn, with everything else that was seen."""
    if not recording.frames:
        return Diagnosis("undetermined", "Nothing has been measured yet.", ())
    with np.errstate(all="ignore"):
        e = Evidence(recording)
        learning = judge(e)
        seen = [symptom for rule in RULES if (symptom := rule(e))]
        seen.sort(key=lambda s: (s.grade == "note", s.grade == "warning", s.secondary))
        problems = _problems(seen, learning, e)
        blind = _blindness(e)
        if not (problems or learning.learns or blind) and learning.judged and learning.out_of_time:
            problems = [_slow(e, learning)]

    findings = [_finding(s, "problem") for s in problems]
    others = [s for s in seen if s not in problems and not (s.passed and learning.learns)]
    findings += [_finding(s, "note" if s.grade == "note" else "warning") for s in others]
    if problems:
        summary = words.opening(problems[0].message, 2)
        if problems[0].kind == "unscaled_data" and len(problems) > 1:
            summary += " " + words.opening(problems[1].message, 1)
        return Diagnosis(problems[0].kind, summary, tuple(findings))
    verdict = "healthy" if learning.learns and not blind else "undetermined"
    return Diagnosis(verdict, _summary(e, learning, blind, findings), tuple(findings))


def _problems(seen: list[Symptom], learning: Learning, e: Evidence) -> list[Symptom]:
    """The symptoms that explain a failure, or none while there is no failure to explain."""
    fatal = [s for s in seen if s.grade == "fatal"]
    if fatal and (learning.learns or fatal[0].kind == "slow_learning"):
        return fatal
    causes = [s for s in seen if s.grade in ("fatal", "evident", "cause")]
    if not any(s.kind in DAMAGE for s in causes) and (e.timid or fatal):
        causes = [s for s in causes if s.kind != "unscaled_data"]
    evident = any(s.grade == "evident" for s in causes)
    if learning.judged:
        failing = not learning.learnt if evident else learning.had_chance and not learning.learns
    else:  # a loss that fell may only have fallen to a constant guess's, as a dead network's does
        failing = evident and (not learning.learns or e.last("output_signal") == 0)
    return causes if fatal or failing else []


def _slow(e: Evidence, learning: Learning) -> Symptom:
    recent = e.excess[e.steps >= e.step / 2]
    falling = recent[-1] < 0.98 * e.excess[e.steps <= e.step / 2][-1:]
    if e.timid:
        moved = f"under {int(100 * e.travel) + 1}%"
        reason = f"the steps are too small or too few: the weights have moved by {moved}"
        advice = "Raise the learning rate or train for longer, and check warm-up and clipping."
    elif np.nanmax(e.now("update_ratio"), initial=0) >= flat.LARGE_STEP:
        reason, advice = "the steps are too large to settle", "Lower the learning rate."
    elif falling.any():
        reason = f"{e.step:,} steps are too few: the loss is still falling"
        advice = "Train for longer, or raise the learning rate."
    else:
        reason = "the loss has stalled"
        advice = "Try a higher rate or a wider network; check the labels, dropout and weight decay."
    return Symptom(
        "slow_learning", "cause", (), e.step,
        f"The layers are sound, but {reason}. {learning.evidence}", "updates", advice,
    )  # fmt: skip


def _blindness(e: Evidence) -> str:
    """Why the inside cannot be vouched for, if it cannot."""
    if e.setup.unobserved:
        return e.setup.unobserved[0]
    if not e.curves:
        return "No activation was observed."
    unseen = np.flatnonzero(np.isnan(e.now("dead")))
    return f"Nothing was measured in {words.layers(e.named(unseen))}." if len(unseen) else ""


def _summary(e: Evidence, learning: Learning, blind: str, findings: list[Finding]) -> str:
    warnings = [words.opening(f.message, 1) for f in findings if f.severity == "warning"]
    if blind:
        state = "It learns" if learning.learns else "It has not been seen to learn"
        return f"{state}, but not everything could be observed. {blind}"
    if learning.learns:
        harmless = (
            f" It learns despite this: {warnings[0][0].lower()}{warnings[0][1:]}"
            if warnings
            else ""
        )
        return learning.evidence + harmless
    if not learning.judged and learning.had_chance:
        return f"There is no yardstick to tell whether it has learnt. {learning.evidence}"
    return f"It is too early to tell. {warnings[0] if warnings else learning.evidence}"


def _finding(s: Symptom, severity: Severity) -> Finding:
    return Finding(s.kind, severity, s.layers, s.step, s.message, s.chart, s.advice)
