"""The rule about attention: heads that look at one key only pass no gradient to their logits."""

import numpy as np

from actlab.diagnose.evidence import Evidence, highest
from actlab.diagnose.findings import Cause, Stage

SATURATED = 0.05  # a head's relative entropy; trained models have a few heads below it
TIED, HUGE = 0.3, 100  # the same, and a logit, where equal keys share what one would get
MOST = 0.75  # of a layer's heads


def saturated_attention(e: Evidence) -> Cause | None:
    """A task may need hard attention, so it is a warning only if it was never soft."""
    layers, entropy = e.setup.attention, e.recording.by_head("relative_entropy")
    known = np.flatnonzero(np.isfinite(entropy).any(axis=1))
    if not len(known):
        return None
    sizes = np.array([layer.heads for layer in layers])
    starts, logits = np.cumsum(sizes) - sizes, e.recording.by_head("max_logit")
    sharp = (entropy < np.where(logits >= HUGE, TIED, SATURATED))[known]
    shares = np.add.reduceat(sharp, starts, axis=1, dtype=float) / sizes
    hurt = np.flatnonzero(shares[-1] >= MOST)
    if not len(hurt):
        return None
    own = slice(starts[hurt[0]], starts[hurt[0]] + sizes[hurt[0]])
    born = bool(shares[0, hurt[0]] >= MOST)
    facts = {
        "heads": np.flatnonzero(sharp[-1, own]).tolist(),
        "entropy": float(np.nanmean(entropy[known[-1], own])),
        "logit": highest(logits[known[-1], own]),
    }
    step = int(e.steps[known[(shares[:, hurt[0]] >= MOST).argmax()]])
    return Cause(
        "attention", "large_logits" if born else "logits_grew", step,
        tuple(layers[index].name for index in hurt), facts, Stage.BEHIND,
        secondary=not born or e.diverged, warns=born and not e.setup.pretrained,
    )  # fmt: skip
