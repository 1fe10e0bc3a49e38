"""Rules about the signal: fading or blowing up, with depth or in time."""

import numpy as np

from actlab.diagnose import words
from actlab.diagnose.evidence import Evidence, Grade, Symptom, highest

FADED = 0.03  # the first layer's gradient over the last's; sound networks lie between 0.1 and 10
CALM, HUGE = 10, 100  # times the loss of a constant guess
RUNAWAY = 1000  # times a layer's starting weights; steps of a bounded size do not get that far


def vanishing_gradients(e: Evidence) -> Symptom | None:
    """A ratio, since every gradient is tiny after convergence; and at the pre-activations, since
    weight gradients are equally tiny everywhere if the signal fades on the way forward too."""
    gradients = e.table("pre_grad_rms")
    seen = np.flatnonzero(np.isfinite(gradients).any(axis=0))
    if not len(seen):
        return None
    # The output's own gradient shows a loss in the last weights. Width alone may cost a factor 10.
    top = np.fmax(gradients[:, seen[-1]], e.series("output_pre_grad_rms") / 10)
    ratios = gradients / top[:, None]
    first = ratios[:, seen[0]]
    faded = (first > 0) & (first < FADED)
    born, still = faded[np.isfinite(first).argmax()], faded[e.latest]
    if not (born or still):
        return None
    frame = int(faded.argmax()) if born else e.latest
    layers = e.named(np.flatnonzero(ratios[frame] < FADED))
    message = (
        f"The gradient {'fades' if still else 'at first faded'} on its way back: layer {layers[0]} "
        f"{'gets' if still else 'got'} {words.figure(1 / first[frame])} times less than the top "
        "of the network. "
    )
    steepest = min(curve.steepest for curve in e.curves)
    if not born:
        reason, advice = "It was sound at the start, and is lost in flat units.", ""
    elif 0 < steepest < 0.5:
        reason = f"The activation's slope is at most {steepest:.2g}, and layers multiply."
        advice = "Use ReLU or tanh in hidden layers, or add normalisation or skip connections."
    else:
        reason = "The weights are too small for this depth, so each layer shrinks the signal."
        advice = "Use He initialisation for rectifiers and Xavier for tanh, at scale 1."
    return Symptom(
        "vanishing_gradients", "cause", layers, e.onset(faded), message + reason, "gradient",
        advice, secondary=not born, passed=not still or not born,
    )  # fmt: skip


def exploding_gradients(e: Evidence) -> Symptom | None:
    excess = e.excess
    born = excess[0] >= (HUGE**2 if e.timid else HUGE)
    runaway = (
        e.growth >= RUNAWAY and np.fmax(highest(e.series("output_peak")), highest(excess)) >= HUGE
    )
    if not (e.diverged or born or runaway or (excess[-1] >= HUGE and not e.timid)):
        return None

    if e.diverged:
        what = f"Training diverged: by step {e.step:,} its numbers were no longer finite."
    elif highest(excess) >= HUGE:
        what = f"The loss blew up to {words.times(highest(excess))}."
    else:
        what = f"The weights blew up to {words.figure(e.growth)} times their starting size."
    # It began where the loss last climbed clear of a constant guess's, on its way to the top.
    top = len(excess) - 1 if e.diverged else int(np.nan_to_num(excess).argmax())
    calm = np.flatnonzero(excess[:top] < CALM)
    began = 0 if born or not len(calm) else calm[-1] + 1
    layers = _first_blown(e, began)
    where = f", first in layer {layers[0]}" if layers else ""
    if began == 0 and excess[0] >= CALM:
        why = f"The signal was too large before any training{where}: the loss started at "
        why += f"{words.times(excess[0])}."
        advice = "Scale the inputs and the starting weights down, or add normalisation."
    else:
        why = f"The steps are too large: it took off at step {e.steps[began]:,}{where}."
        advice = "Lower the learning rate, or clip the gradient."
    # A start that was merely loud, and that training calmed without harm, explains little.
    overcome = excess[0] < HUGE**2 and excess[-1] < CALM and e.growth < CALM
    grade: Grade = "evident" if runaway or excess[0] >= HUGE**2 else "cause"
    return Symptom(
        "exploding_gradients", "fatal" if e.diverged else grade, layers, int(e.steps[began]),
        f"{what} {why}", "gradient" if e.curves else "loss", advice,
        secondary=not (e.diverged or runaway or (born and not overcome)),
    )  # fmt: skip


def _first_blown(e: Evidence, frame: int) -> tuple[int | str, ...]:
    """The layers whose outputs were the first, from this frame on, to be huge or not finite."""
    spread = e.table("act_std")
    blown = (spread[frame:] >= HUGE) | (np.isnan(spread[frame:]) & np.isfinite(spread[0]))
    return e.named(np.flatnonzero(blown[blown.any(axis=1).argmax()]))
