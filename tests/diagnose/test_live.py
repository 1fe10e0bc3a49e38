"""Verdicts while a run is in progress, or changed in mid-run."""

from itertools import groupby

import pytest

from actlab import Event
from actlab.diagnose import diagnose
from actlab.recording import Recording

KILL = {"depth": 5, "steps": 300, "events": (Event(step=200, lr=2.0),)}


def shown(run):
    """Each verdict in turn, with the step at which it appeared."""
    recording = run.recording
    live = [(diagnose(recording.until(i)).verdict, step) for i, step in enumerate(recording.steps)]
    return [next(group) for _, group in groupby(live, key=lambda pair: pair[0])]


@pytest.mark.parametrize(
    ("changes", "verdict", "earliest", "latest"),
    [
        ({}, "healthy", 1, 60),
        ({"lr": 1.0, "depth": 5}, "dying_units", 1, 20),
        ({"lr": 1e-6}, "slow_learning", 120, 140),
        ({"activation": "sigmoid", "depth": 8, "optimizer": "sgd"}, "vanishing_gradients", 40, 50),
        ({"activation": "sigmoid", "depth": 2, "lr": 0.05}, "healthy", 10, 150),  # a slow start
    ],
    ids=str,
)
def test_waits_and_then_gives_one_verdict(trained, changes, verdict, earliest, latest):
    waiting, (given, step) = shown(trained(frames=60, **changes))
    assert waiting == ("undetermined", 0)
    assert given == verdict
    assert earliest <= step <= latest


def test_what_is_broken_at_birth_shows_at_once(trained):
    assert shown(trained(bias=-10.0)) == [("dying_units", 0)]
    assert shown(trained(activation="step")) == [("no_gradient", 0)]


def test_a_healthy_network_killed_in_mid_run_ends_sick(trained):
    run = trained(frames=60, **KILL)
    assert [verdict for verdict, step in shown(run) if step <= 200][-1] == "healthy"
    assert run.verdict == "dying_units"
    assert 200 <= run.findings[0].step <= 216


def test_a_run_stopped_early_is_not_slow(trained):
    recording = trained(lr=0.0003).recording
    early = [frame for frame in recording.frames if frame.step < 20]
    assert diagnose(Recording(recording.setup, early, "stopped")).verdict == "undetermined"
