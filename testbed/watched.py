"""Trains a labelled case under `actlab.watch`, as its user would."""

import inspect
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

import torch

import actlab
from testbed import plain


def watch_script(build: Callable[..., Any], seed: int, **options: bool) -> tuple[actlab.Run, Any]:
    """Returns the run, and what the case's own `train` returned.

    `build(**options)` gives `(model, optimizer, train)`, as the reported mistakes and the sound
    trainings do.
    """
    torch.manual_seed(seed)
    model, optimizer, train = build(**options)
    logs_validation = "log" in inspect.signature(train).parameters
    with actlab.watch(model, optimizer, quiet=True) as run:
        result = train(run.log) if logs_validation else train()
    return run, result


def watch_settings(settings: plain.Settings, seed: int) -> actlab.Run:
    """Trains an experiment's settings in an ordinary PyTorch loop, and returns the run."""
    runs = []

    def start_watching(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Any:
        runs.append(actlab.watch(model, optimizer))
        return runs[0]

    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        plain.fit(settings, seed, start_watching)
    return runs[0]
