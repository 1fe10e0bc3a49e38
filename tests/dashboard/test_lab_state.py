"""The Lab's state against the real worker, without a browser."""

import io
import random
import time

import numpy as np
import pytest
import torch

import actlab
from actlab import Event, Experiment
from actlab.jobs import client
from actlab.jobs.client import Worker
from actlab.report import export
from ui.common.tab import Tab
from ui.lab.state import EXTRA_STEPS, Lab

SMALL = Experiment(dataset="xor", depth=2, width=8, lr=0.01, steps=120)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("lab")]  # one worker process for all


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACTLAB_HOME", str(tmp_path_factory.mktemp("worker")))
        worker = Worker()
    yield worker
    worker._process.stdin.close()


def until(lab, reached):
    """Do what the page's reruns do, until `reached()` is true."""
    deadline = time.monotonic() + 90
    lab.follow_controls()
    while not reached():
        assert time.monotonic() < deadline
        time.sleep(0.01)
        lab.follow_controls()


def finish(lab):
    lab.set_speed(0)
    if lab.live_job:
        lab.play()
    until(lab, lambda: not lab.live_job and lab.shows_newest_run and lab.run.status != "running")


@pytest.fixture
def lab(worker):
    """Paused at step 0."""
    lab = Lab(Tab(worker))
    lab.start(SMALL, playing=False)
    until(lab, lambda: lab.shows_newest_run)
    yield lab
    lab.tab.cancel_job("lab")


def step_to(lab, step):
    while (before := lab.step) < step:
        lab.single_step()
        until(lab, lambda: lab.step > before)


def test_it_steps_while_paused_and_plays_to_the_end(lab):
    step_to(lab, 3)
    assert (lab.run.recording.steps.tolist(), lab.playing, lab.needs_redraws()) == (
        [0, 1, 2, 3],
        False,
        False,
    )
    finish(lab)
    assert (lab.step, lab.run.status) == (120, "finished")


def test_stepping_through_the_past_trains_nothing(lab):
    step_to(lab, 3)
    lab.frame_index = 1
    lab.single_step()
    assert (lab.step, len(lab.run.recording.frames)) == (2, 4)
    lab.single_step()
    assert (lab.step, lab.frame_index) == (3, -1)


def test_a_change_in_mid_run_keeps_the_run_and_leaves_the_tab_alone(lab):
    step_to(lab, 2)
    name = lab.run_id
    lab.intervene(lr=0.3)
    finish(lab)
    assert (lab.run_id, lab.tab.experiment, lab.learning_rate) == (name, SMALL, 0.3)
    assert lab.run.name.endswith("rate 0.3 at step 2")
    assert lab.experiment == SMALL.replace(events=[Event(step=2, lr=0.3)])
    np.testing.assert_equal(lab.run.weights, actlab.train(lab.experiment, frames=2).weights)

    lab.tab.use(SMALL.replace())  # as when a cell of the map is opened
    until(lab, lambda: lab.run_id != name and lab.shows_newest_run)
    assert lab.experiment == SMALL


def test_a_change_in_the_past_branches_there_and_keeps_later_ones(lab):
    step_to(lab, 4)
    lab.intervene(lr=0.3)
    until(lab, lambda: lab.experiment.events)
    name, lab.frame_index = lab.run_id, 1
    lab.intervene(revive=True)
    finish(lab)
    assert lab.run_id != name
    assert lab.experiment.events == (Event(step=1, revive=True), Event(step=4, lr=0.3))


def test_a_change_at_the_end_makes_the_run_longer(lab):
    finish(lab)
    lab.intervene(lr=0.1)
    finish(lab)
    assert lab.step == lab.tab.experiment.steps == 120 + EXTRA_STEPS


def test_only_a_different_experiment_starts_again(lab):
    name = lab.run_id
    lab.tab.use(SMALL.replace())
    lab.follow_controls()
    assert lab.run_id == name
    lab.tab.use(SMALL.replace(bias=-1))
    until(lab, lambda: lab.run_id != name and lab.shows_newest_run)
    assert lab.run.experiment.bias == -1


def test_a_reload_takes_the_run_over_but_a_second_tab_does_not(lab, worker):
    step_to(lab, 2)
    second, reloaded = Lab(Tab(worker, SMALL)), Lab(Tab(worker, SMALL))
    second.follow_controls(lab.run_id)
    second.tab.cancel_job("lab")
    lab.tab.disconnect()
    reloaded.follow_controls(lab.run_id)
    assert second.run_id != lab.run_id == reloaded.run_id
    assert (reloaded.step, reloaded.playing) == (2, False)
    step_to(reloaded, 3)


def settle(lab):
    until(lab, lambda: lab.shows_newest_run and not lab.needs_redraws())


def test_the_past_stays_still_after_a_step(lab):
    step_to(lab, 3)
    settle(lab)
    for index in (1, 0):
        lab.frame_index = index
        assert not lab.needs_redraws()  # or the replay slider would vanish


def test_play_goes_on_from_the_frame_on_screen_and_step_stops_at_the_end(lab):
    finish(lab)
    name, steps_shown = lab.run_id, []
    lab.single_step()
    assert (lab.run_id, lab.step) == (name, 120)
    lab.frame_index = 50
    start = lab.step
    lab.play()

    def has_stopped():
        steps_shown.append(lab.step)
        return not lab.needs_redraws()

    until(lab, has_stopped)
    assert (lab.run_id, steps_shown[-1]) == (name, 120)
    assert start <= steps_shown[0] and steps_shown == sorted(steps_shown)


def test_a_revival_shows_while_paused_and_changes_of_one_step_are_one_event(lab):
    lab.start(SMALL.replace(bias=-3), playing=False)
    settle(lab)
    dead = sum(map(len, lab.run.dead_units.values()))
    for rate in (0.1, 0.03):
        lab.intervene(lr=rate)
    lab.intervene(revive=True)
    settle(lab)
    assert lab.experiment.events == (Event(step=0, lr=0.03, revive=True),)
    assert (lab.step, lab.playing) == (1, False)
    assert sum(map(len, lab.run.dead_units.values())) < dead


def test_a_lost_connection_pauses_every_job_and_coming_back_resumes_it(lab):
    lab.start(SMALL.replace(steps=10**6))
    grid = {"experiment": SMALL.settings(), "axes": {"seed": list(range(40))}, "own_init": False}
    study = lab.tab.ensure_job("map", grid)
    lab.tab.disconnect()
    time.sleep(1)
    lab.poll()
    step, name = lab.step, lab.run_id
    time.sleep(0.5)
    lab.poll()
    assert lab.step == step and study.live
    lab.tab.reconnect()
    until(lab, lambda: lab.step > step and not study.live)
    assert (lab.run_id, len(study.results)) == (name, 40)


def test_after_a_long_absence_the_run_goes_on_from_where_it_was(lab, monkeypatch):
    monkeypatch.setattr(client, "PARKED_SECONDS", 0)
    step_to(lab, 3)
    job = lab.job
    lab.tab.disconnect()
    while job.live:
        time.sleep(0.01)
    lab.tab.reconnect()
    lab.follow_controls()
    assert lab.step >= 3 and lab.playing
    finish(lab)
    assert lab.step == 120


def test_fixes_and_the_failing_run_outlast_applying_one(lab):
    lab.start(SMALL.replace(bias=-5))
    finish(lab)
    failing = lab.run
    lab.try_fixes()
    until(lab, lambda: not lab.tab.jobs["fixes"].live and failing.fixes)
    lab.poll()
    for fix in failing.fixes[:2]:
        lab.apply(fix)
        finish(lab)
        assert (lab.tried_run, lab.run.experiment) == (
            failing,
            failing.experiment.replace(**fix.changes),
        )
    lab.apply(next(fix for fix in failing.fixes if not fix.changes))
    lab.follow_controls()
    assert (lab.run, lab.live_job, lab.experiment) == (failing, None, failing.experiment)


def test_a_study_is_found_as_it_was_left_but_for_the_users_changes():
    tab = Tab(None, SMALL, page="map")
    tab.send_to_lab(SMALL.replace(activation="tanh", lr=1, seed=2))
    tab.experiment = tab.experiment.replace(bias=-1)
    tab.go_to("map")
    assert tab.experiment == SMALL.replace(bias=-1)


@pytest.mark.parametrize("seed", range(6))
def test_any_sequence_of_controls_shows_the_run_that_the_link_describes(lab, seed):
    moves, rates = random.Random(seed), iter(np.geomspace(0.001, 0.05, 40).tolist())

    def scrub():
        if lab.shows_newest_run and not lab.needs_redraws():
            lab.frame_index = moves.randrange(-1, len(lab.run.recording.frames) - 1)

    def change_rate():
        asked.append(next(rates))
        lab.intervene(lr=asked[-1])
        assert asked[-1] in (lab.learning_rate, *(event.lr for event in lab.experiment.events))

    def step():
        before, still = lab.step, not lab.needs_redraws() and not lab.at_end
        lab.single_step()
        settle(lab)
        assert lab.step > before if still else lab.step >= before

    def play():
        before = 0 if lab.at_end else lab.step
        if lab.playing:
            lab.pause()
        else:
            lab.play()
        assert lab.step >= before

    def reconnect():
        lab.tab.disconnect()
        lab.tab.reconnect()

    asked = []
    controls = [
        scrub, scrub, change_rate, step, step, play, play, reconnect,
        lambda: lab.intervene(revive=True),
        lambda: lab.set_speed(moves.choice([0, 1, 4])),
        lambda: time.sleep(0.05),
    ]  # fmt: skip
    for _ in range(30):
        moves.choice(controls)()
        lab.follow_controls()
    lab.pause()
    settle(lab)

    steps = [event.step for event in lab.experiment.events]
    assert steps == sorted(set(steps))
    assert not asked or asked[-1] in [event.lr for event in lab.experiment.events]
    copy = actlab.load(io.BytesIO(export.as_zip(lab.run)))
    last = lab.run.recording.frames[-1].step
    again = actlab.train(lab.experiment.replace(steps=last), frames=2)
    assert (copy.experiment, copy.history.step.iloc[-1]) == (lab.experiment, last)
    torch.testing.assert_close(copy.weights, again.weights, rtol=0, atol=0)
