"""A run in one row, for maps and scorecards."""

from typing import Any

import numpy as np

from actlab.runs.run import Run

SHARES = ("dead", "stuck", "sparsity", "saturated")


def outcome(run: Run) -> dict[str, Any]:
    """The verdict and the last frame. `gradient` is the first layer's `pre_grad_rms`."""
    last = run.recording.frames[-1]
    return {
        "verdict": run.verdict,
        "val_score": last.overall.get("val_score", np.nan),
        **{name: float(run.recording.share(name)[-1]) for name in SHARES},
        "gradient": float(run.recording.first_layer("pre_grad_rms")[-1]),
        "loss": last.overall.get("loss", np.nan),
        "last_step": last.step,
        "status": run.status,
    }
