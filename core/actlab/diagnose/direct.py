"""Rules about what is seen directly: the data, the loss, the loop and the regularisation."""

from collections.abc import Iterator

import numpy as np

from actlab.diagnose.evidence import Evidence, highest, lowest
from actlab.diagnose.findings import Cause, Stage
from actlab.diagnose.flat import BLOCKED, SHUT
from actlab.diagnose.learning import ENOUGH_STEPS, USEFUL_FIT, fit_loss, score_noise

ALWAYS, FAILING, LAST_RESORT = Stage.LEARNT, Stage.LEARNING, Stage.FAILED
# What a watcher can observe, causes before their effects: from which stage each is a problem, and
# whether it is a warning otherwise. Freezing and accumulating are usually done on purpose.
SEEN: dict[str, tuple[Stage, bool]] = {
    "nan_inputs": (ALWAYS, True),
    "nan_targets": (ALWAYS, True),
    "nan_in_preparation": (ALWAYS, True),
    "broadcast": (ALWAYS, True),
    "one_logit": (ALWAYS, True),
    "nll_logits": (ALWAYS, True),
    "targets_out_of_range": (ALWAYS, True),
    "softmax_over_batch": (ALWAYS, True),
    "swapped_arguments": (FAILING, True),
    "kl_not_log": (FAILING, True),
    "nll_probabilities": (FAILING, True),
    "maximised": (Stage.BEHIND, False),
    "opposed": (Stage.UNKNOWN, False),
    "bottomless": (ALWAYS, True),
    "targets_not_probabilities": (Stage.BEHIND, True),
    "nll_unnormalised": (Stage.BEHIND, False),
    "no_step": (ALWAYS, True),
    "cleared_before_step": (ALWAYS, True),
    "unregistered": (ALWAYS, True),
    "loss_cut": (ALWAYS, True),
    "no_backward": (ALWAYS, True),
    "never_cleared": (FAILING, True),
    "stepped_on": (FAILING, True),
    "cut_off": (Stage.BEHIND, True),
    "rarely_steps": (Stage.BEHIND, False),
    "rarely_backward": (Stage.BEHIND, False),
    "not_in_optimizer": (Stage.BEHIND, False),
    "nan_in_loss": (ALWAYS, True),
    "nan_in_output": (ALWAYS, True),
    "nan_in_layer": (ALWAYS, True),
    "nan_in_gradient": (ALWAYS, True),
    "nan_in_update": (ALWAYS, True),
    "frozen": (LAST_RESORT, False),
    "unused": (LAST_RESORT, False),
    "classes_as_numbers": (LAST_RESORT, False),
}
WITHOUT_GRADIENT = ("cut_off", "stepped_on", "unused", "frozen")
OF_SIGN = ("maximised", "opposed", "bottomless")
BLOWN_UP = 1e6  # times a constant guess's loss
OPPOSED = -0.15  # the correlation of outputs with labels
RATE_GONE = 1e-3  # of the highest learning rate so far
HEAVY_DROPOUT = 0.3
SHRUNK = 0.8  # of the weights' starting size
COLLAPSED = 0.995  # the mean cosine between outputs


def observed(e: Evidence) -> Iterator[Cause]:
    seen = _seen(e)
    seen -= _explained(e, seen)
    for what, (stage, warns) in SEEN.items():
        if what not in seen:
            continue
        own = e.observed.get(what)
        names, step = (own.names, own.step) if own else ((), e.start)
        layers = tuple(name for name in e.recording.names if name in names)
        yield Cause(
            what, what, int(e.steps[e.steps <= step].max(initial=e.start)), layers,
            {"names": names, "at": step}, stage, stage == LAST_RESORT, severe=True, warns=warns,
        )  # fmt: skip


def _seen(e: Evidence) -> set[str]:
    """Keys of SEEN: what the watcher noted, and what the frames show of the loss."""
    correlation, start = e.series("target_correlation"), e.first("loss")
    grown = e.peak("output_peak") >= 100 * np.fmax(e.first("output_peak"), 1)
    shown = {
        "broadcast": e.peak("broadcast") == 1,
        "opposed": correlation[-1] < min(OPPOSED, correlation[0]) and e.last("loss") < start,
        "bottomless": grown and lowest(e.series("loss")) <= -100 * np.fmax(abs(start), 1),
    }
    return {*e.observed, *(what for what in shown if shown[what])}


def _explained(e: Evidence, seen: set[str]) -> set[str]:
    """What follows from something else, or is meant."""
    found: set[str] = set()
    if "not_in_optimizer" in seen:  # which is why the optimizer's own have no gradient
        found.add("loss_cut")
    if (seen - found) & {"loss_cut", "no_backward"} or any(curve.stepwise for curve in e.curves):
        found.update(WITHOUT_GRADIENT)
    if highest(e.now("off") * [layer.is_code for layer in e.setup.layers]) >= SHUT:
        found.add("stepped_on")  # the comparison passes gradient to whatever it lets through
    if not e.diverged:
        found.update(what for what in seen if what.startswith("nan_"))
    if highest(e.relative_loss) >= BLOWN_UP:  # after that, any operation may overflow
        found.update(what for what in seen if what.startswith("nan_in_"))
    if not e.supervised:
        found.update(OF_SIGN)
    last_resorts = {what for what, (stage, _) in SEEN.items() if stage == LAST_RESORT}
    if e.barely_trained and e.cumulative_update > 0:  # small steps explain the failure
        found |= last_resorts
    tuned = e.last("output_update_ratio") > 0 or np.isnan(e.cumulative_update)
    if e.setup.pretrained and tuned:  # a fine-tune of the head alone, or of adapters
        found |= last_resorts | {"not_in_optimizer"}
    return found


def constant_data(e: Evidence) -> Iterator[Cause]:
    if e.step and e.peak("input_signal") == 0 and e.last("constant_loss") > 0 and e.supervised:
        yield Cause("constant_inputs", "constant_inputs", e.start, blamed_from=Stage.BEHIND)
    # A residual or a penalty is rightly held against zeros, so only the model's own output counts.
    direct = np.isfinite(e.last("output_squashed")) and not e.last("loss_share") < 0.9
    constant = abs(e.peak("constant_loss")) < 1e-12 and "one_logit" not in e.observed
    if constant and direct and e.supervised and (e.step >= 8 or not e.setup.watched):
        yield Cause("constant_targets", "constant_targets", e.start, blamed_from=ALWAYS)
    elif e.last("one_class_batches") >= 0.5 and e.supervised:
        yield Cause("sorted_batches", "sorted_batches", e.start, severe=True)


def rate_gone(e: Evidence) -> Iterator[Cause]:
    """A schedule that ends at zero is usual, so it must have been there for 30% of the run."""
    rates = e.series("lr")
    gone = rates <= RATE_GONE * highest(rates)
    if not (e.step and gone[-1]):
        return
    start = int(e.steps[max(np.flatnonzero(~gone), default=-1) + 1])
    facts = {"rate": rates[-1], "most": highest(rates)}
    if gone.all():
        yield Cause("rate_zero", "rate_zero", start, blamed_from=Stage.UNKNOWN)
    elif start <= 0.7 * e.step:
        yield Cause("rate_gone", "rate_gone", start, facts=facts, severe=True, warns=False)


def unrelated_labels(e: Evidence) -> Iterator[Cause]:
    """Neither simple fit finds anything, and the network has not on held-out rows either."""
    if not (e.fit_gain < USEFUL_FIT / 2 and not fit_loss(e) < 0.98 and e.supervised):
        return
    chance = e.last("val_constant_score")
    if e.barely_trained or e.step < ENOUGH_STEPS or highest(e.now("off")) >= BLOCKED:
        return
    if np.isfinite(chance):
        ever = lowest(e.series("val_loss")) < 0.95 * e.guess
        if not (ever or e.peak("val_score") > chance + 2.5 * score_noise(e, chance)):
            yield Cause("unrelated", "unrelated", e.start, blamed_from=ALWAYS)
    elif e.last("loss") >= 0.5 * e.guess:
        blind = e.last("fit_reduced") > 0  # to order and place, so that their failure says little
        yield Cause("unrelated", "unrelated", e.start, secondary=blind, severe=True, warns=False)


def collapse(e: Evidence) -> Iterator[Cause]:
    """Under a supervised loss, one output for all rows is a symptom, and has a better name."""
    cosine = e.series("output_cosine")
    by_design = not e.supervised and e.setup.objective != "reinforcement"
    unjudged = by_design or (e.supervised and not e.last("constant_loss") > 0)
    ignores_input = e.last("loss_share") < 1 and e.relative_loss[-1] > 0.9 and not e.setup.classes
    if e.step >= 10 and cosine[-1] >= COLLAPSED and (unjudged or ignores_input):
        step = e.onset(cosine >= COLLAPSED)
        stage = Stage.UNKNOWN if e.barely_trained else FAILING
        dead = e.supervised and highest(e.now("off")) >= SHUT
        yield Cause("collapse", "collapse", step, (), {"cosine": cosine[-1]}, stage, secondary=dead)


def over_regularised(e: Evidence) -> Iterator[Cause]:
    norms = np.sqrt(np.nansum(e.table("weight_norm") ** 2, axis=1))
    decay, left = e.last("weight_decay"), norms[e.latest] / norms[0]
    # AdamW's decay holds each weight under 1 / decay. Any other is a penalty added to the loss.
    pull = decay if e.setup.optimizer == "adamw" else decay * norms[0] ** 2 / e.guess
    facts = {"decay": decay, "left": left, "dropout": e.peak("dropout")}
    if e.barely_trained or (e.fit_gain >= USEFUL_FIT and e.score[-1] >= e.last("fit_score")):
        return
    if left <= SHRUNK and pull >= 0.4:
        yield Cause("decayed", "weight_decay", e.start, facts=facts, severe=True, warns=False)
    elif left <= SHRUNK and lowest(e.series("loss_share")) < 0.7:
        yield Cause("decayed", "penalty", e.start, facts=facts, severe=True, warns=False)
    elif e.peak("dropout") >= HEAVY_DROPOUT and e.step >= ENOUGH_STEPS:
        heavy = e.peak("dropout") > 0.55
        yield Cause(
            "dropout", "dropout", e.start, facts=facts, secondary=not heavy, severe=heavy,
            warns=False,
        )  # fmt: skip


def overfitting(e: Evidence) -> Iterator[Cause]:
    """By the held-out score, or failing that by the held-out loss, which rises with confidence."""
    if not (e.supervised and e.relative_loss[-1] < 0.85):
        return
    train, held, best = e.score[-1], e.last("val_score"), e.peak("val_score")
    chance = np.nan_to_num(e.last("val_constant_score"), nan=e.last("constant_score"))
    if np.isfinite(train + held + chance) and best <= 1:
        noise = score_noise(e, held)
        # A logged score comes without its rows, and a few rows show too little either way.
        rows = e.last("val_rows")
        slack = 0.125 * (train - chance) if np.isnan(rows) else noise * (rows >= 100)
        lost = held <= chance + slack and train > chance
        lost &= train - held > 2 * noise
        gap = train - held > 0.15 + 2 * noise or (best - held > 0.05 + noise < train - held)
        facts = {"train": train, "held": held, "chance": chance, "best": best}
        what = "overfit_accuracy" if e.setup.classes else "overfit_r2"
        step = e.onset(e.series("val_score") == best)
    else:
        held, best = e.last("val_loss"), lowest(e.series("val_loss"))
        lost, gap = held >= e.guess, held > 1.3 * best + 0.05 * e.guess
        facts = {"train": e.last("loss"), "held": held, "chance": e.guess, "best": best}
        what, step = "overfit_loss", e.onset(e.series("val_loss") == best)
    if lost or gap:
        yield Cause(what, "overfit", step, (), facts, ALWAYS if lost else None, secondary=True)
