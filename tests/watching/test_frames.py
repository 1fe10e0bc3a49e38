"""When frames are taken, and what is written and printed."""

import math
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actlab
from actlab.watching.schedule import plan_after

pytestmark = pytest.mark.usefixtures("nothing_left_behind")


def planned(steps, seconds_per_step):
    dues = [0]
    while dues[-1] < steps:
        dues.append(plan_after(dues[-1], 64, (dues[-1] + 1) * seconds_per_step, None).due)
    return np.array(dues)


@pytest.mark.parametrize("seconds_per_step", [1e-4, 1e-2, 1.0])
def test_a_million_steps_make_hundreds_of_frames_that_keep_coming(seconds_per_step):
    dues = planned(1_000_000, seconds_per_step)
    assert dues[:5].tolist() == [0, 1, 2, 3, 4]
    assert 200 < len(dues) < 500
    waits, elapsed = np.diff(dues) * seconds_per_step, (dues[:-1] + 1) * seconds_per_step
    assert (waits <= np.maximum(max(10, 100 * seconds_per_step), elapsed / 30)).all()


def test_a_run_with_a_million_steps_of_frames_opens_quickly(mlp, loop):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with actlab.watch(model, optimizer) as run:
        loop(model, optimizer, 5)
    run.recording.frames = [replace(run.recording.frames[-1], step=s) for s in planned(1e6, 1.0)]
    folder, start = run.save(), time.process_time()
    assert actlab.load(folder).diagnosis
    assert time.process_time() - start < 2


def test_a_reader_follows_the_run_as_it_goes(mlp, loop):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with actlab.watch(model, optimizer) as run:
        reader, seen = actlab.load(run.folder.name), []
        for _ in range(3):
            loop(model, optimizer, 20)
            reader.refresh()
            seen.append((reader.status, len(reader.recording.frames)))
    assert [status for status, _ in seen] == ["running"] * 3
    assert 0 < seen[0][1] < seen[2][1]
    reader.refresh()
    assert (reader.status, reader.recording.steps[-1]) == ("finished", 60)
    assert reader.units.equals(run.units)


def test_a_frame_rests_on_several_batches(mlp, loop, batch):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with actlab.watch(model, optimizer) as run:
        losses = loop(model, optimizer, 70, lambda: batch(32))
    frame = run.recording.frames[-2]
    assert frame.layers["rows"].tolist() == [256, 256]
    assert frame.overall["loss"] == pytest.approx(np.mean(losses[frame.step - 7 : frame.step + 1]))
    assert run.recording.frames[-1].layers["rows"][0] > 1000


@pytest.mark.parametrize("carries_on", [0, 20])
def test_a_divergence_between_frames_is_recorded_as_it_grows(carries_on, loop):
    def draw():
        x = torch.randn(64, 4)
        return x, x[:, :1]

    model = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(0.5), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with actlab.watch(model, optimizer) as run:
        step = len(loop(model, optimizer, 100, draw, F.mse_loss))
        optimizer.param_groups[0]["lr"] = 1.5
        while math.isfinite(loop(model, optimizer, 1, draw, F.mse_loss)[0]):
            step += 1
        loop(model, optimizer, carries_on, draw, F.mse_loss)
    history = actlab.load(run.folder).history
    assert (run.status, run.verdict) == ("diverged", "exploding_gradients")
    assert history.step.iloc[-1] in (step, step + 1)
    assert 1e3 < history.loss.iloc[-2] < math.inf


def test_without_the_rerun_the_model_is_never_called_and_an_unseen_end_is_named(mlp, loop):
    for steps, unobserved in ((None, 1), (60, 0)):
        model, calls = mlp(), []
        model.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with actlab.watch(model, optimizer, rerun=False, steps=steps) as run:
            loop(model, optimizer, 55 if steps is None else steps)
        assert len(calls) == (steps or 55)
        assert len(run.recording.setup.unobserved) == unobserved
    assert run.recording.steps[-1] == 59


def test_it_prints_where_to_look_and_the_verdict_with_untried_advice(mlp, loop, capsys):
    model = mlp()
    model[0].bias.data -= 50
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = actlab.watch(model, optimizer, name="[bold]net[/bold]")
    opening = capsys.readouterr().err
    assert "[bold]net[/bold]" in opening
    assert f"actlab report {run.folder.name}" in opening
    loop(model, optimizer, 20)
    run.close()
    run.close()
    printed = capsys.readouterr()
    assert not printed.out
    assert printed.err.count("Dying units") == 1
    assert f"Advice (untried): {run.findings[0].advice}" in printed.err
    assert "Dead in 1: units 0, 1, 2" in printed.err
