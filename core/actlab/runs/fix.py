"""A change of settings, and what happened when it was tried."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Fix(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)

    changes: dict[str, Any]  # for Experiment.replace; empty for the unchanged control
    label: str  # the change in plain words
    val_score: float  # the mean over seeds; one that diverged counts 0, and it is NaN if all did
    scores: tuple[float, ...]  # seed by seed
    verdict: str
    works: bool  # healthy on every seed, and no worse than the control
    code: str  # the lines of PyTorch that make the change
